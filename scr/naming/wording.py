"""Read what a change's text says about it. Where no rule applies, it is a correction.

The scheduler's thread runs these patterns on users' text, so none may backtrack without a bound.
"""

import re
from collections import Counter
from os.path import commonprefix

_SENTENCE_END = re.compile(r"(?<=[.!?;])(?:\s|<$)|\n|\\n|(?<=[\u3002\uff01\uff1f])")
_WORD = re.compile(r"\w+")

_SHORTENED = re.compile(r"omitted|truncated|elided|pruned|for brevity|to save|not shown", re.I)
_REMOVAL = re.compile(
    rf"{_SHORTENED.pattern}|removed|cleared|snip|dropped|trimmed|compacted|summari[sz]ed|hidden"
    r"|masked|archived|evicted|expired|collapsed|deleted|discarded|offloaded|stripped|no longer"
    r"|shortened|\bcut\b|\bgone\b|\.\.\.|…",
    re.I,
)
_BRACKETS = re.compile(r'[\[(<][^\[\]()<>"{\n]{1,200}[\])>]')
_OUTPUT = re.compile(r"output|result|observation|\blogs?\b|\blines\b|response|screenshot", re.I)
_OUTPUT_LABEL = re.compile(
    r"\W*+([^\W_]++[ _]){0,3}(output|result|observation|log|response|stdout|returned)s?"
    r"( (of|for|from) [^\n:]{1,40})?[*`]*\s?[:>\]\n]",
    re.I,
)
_WITHDRAWN = re.compile(
    r"(^\W*|[\[(<][\w ]{0,24})(redacted|retracted|withdrawn|censored)|^\s*+[*█]{3,}+\s*$", re.I
)
_DIRECTIVE = re.compile(r"\b(never|always|must|do not|don't|shall|system-reminder)\b", re.I)
_SUMMARY = re.compile(
    r"summar|recap|compact|so far|\bearlier\b|previous(ly| conversation| turns| messages)", re.I
)
_SUMMARY_HEADING = re.compile(
    r"^\W{0,8}(\w{1,20} )?(summary|recap)\W{0,4}[:\n>]"
    r"|summary of (the |our )?(earlier|previous|prior|conversation|chat|old)"
    r"|(conversation|story|progress) so far|earlier in (the|this) conversation|following summary",
    re.I | re.M,
)
_THOUGHT = re.compile(
    r"(?:<|^)(think|thinking|thought|reasoning|analysis|scratchpad)>.*?</\1(>|$)"
    r"|\[THINK\].*?\[/THINK\]",
    re.S,
)
_EMPTY_THOUGHT = re.compile(r"<(\w+)>\s*</\1>")

_TIME = re.compile(
    r"(?<![\d:])([01]?\d|2[0-3]):[0-5]\d(?P<seconds>:[0-6]\d([.,]\d+)?)?(\s?[ap]\.?m\b)?(?!\d)",
    re.I,
)
_ZONE = re.compile(r"^\s?(Z|[A-Z]{2,3}T|UTC)\b")
_DATE = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b"
    r"|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b|\d+(st|nd|rd|th|T\b)?",
    re.I,
)
# The words before a reading of a clock, once any date is taken out of them.
_CLOCK = re.compile(
    r"((^|[^\w\s]\s*)(the )?(time|date|now|today|ts)"
    r"|\b(right now|it is|it's|as of|clock|timestamp|date[ _]?time|utc)"
    r"|\b(current|local|server|system|wall|request|session)[ _-]?(date|time)"
    r"|\b(sent|received|generated|started|logged|updated|created|issued|rendered|made))"
    r"([\W_]+(is|reads|says|shows|now|currently|about|and|time|of|day|on|at|the|here|in [\w/]+"
    r"|local|utc|gmt))*[\W_]*$",
    re.I,
)
_BARE_TIME = re.compile(r"\W*time\W*", re.I)
_APPOINTED = re.compile(
    r"meet|deadline|\bdue\b|depart|arriv|\bopen|\bclos|book|appoint|alarm|remind|schedul|expir"
    r"|\blimit|timeout|duration|curfew"
    r"|(?<!ed)(?<!sent)(?<!made)\W(at|by|until|till|before|after|from|to|for|between)\W*$",
    re.I,
)
_ID = re.compile(
    r"(?<![a-z0-9])([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?=\d*[a-f])(?=[a-f]*\d)(?:[0-9a-f]{12,}|(?-i:[0-9a-f]{7,}))|[0-9a-f]{32,}"
    r"|(?=(?:[a-z]*\d+[a-z]){2})[a-z0-9]{16,})(?![a-z0-9])",
    re.I,
)
_LABELLED_ID = re.compile(
    r"((?:(?:request|req|trace|span|correlation|run|session|call)[ _-]?id|nonce|timestamp|\bcch"
    r"|\breq(?=[_-]))"
    r"(?: is)?[\"']?\s?[:=#]?\s?[\"']?)"
    r"(?!\d{4}-\d\d-\d\d|\d\d?:)(?=[\w-]{0,64}\d|[a-f]{5,}\b)[\w-]+",
    re.I,
)
_VALUED_ID = re.compile(
    r"\b(order|account|customer|ticket|invoice|booking|reservation|patient|key|token|secret"
    r"|password|pin|code|colou?r|revert|deploy|checkout|cancel|delete|use|merge|refund"
    r"|look|find|show|send|transfer|wallet|address|user|item|product|sku|parcel|my)(\b|_)",
    re.I,
)
# Where one item of a list ends and the next begins. A tool's JSON counts in any message.
_TOOL_ITEM = re.compile(r"""(?=\{\s*["']type["']: ?["']function)""")
_ITEMS = [
    re.compile(f"(?={start})")
    for start in (r"\n", r"\n\n", r"\n#+ ", r'\{\s*"name":', r"<function>", r"(?<=[.;>}]) ")
]
_ITEMS += [re.compile(r"(?<=\|>)(?=<\|)"), re.compile(r"(?<=\})(?=\{)")]
_ITEM_CHARS = 24
_VALUE_WORDS = 3


class Note:
    """A note stands in the place of text that is gone."""

    def __init__(self, text: str) -> None:
        removal, brackets = bool(_REMOVAL.search(text)), _BRACKETS.findall(text)
        bracketed = bool(brackets) and not has_words(_BRACKETS.sub("", text))
        self.says_removed = removal and bracketed
        self.says_output_removed = removal and bool(_OUTPUT.search(text))
        # "Cut the budget by half" is none, and "(see above)" is one.
        self.is_placeholder = bool(
            bracketed
            or self.says_output_removed
            or (removal and len(_WORD.findall(text)) <= _VALUE_WORDS)
            or _SHORTENED.search(text)
            or any(map(_REMOVAL.search, brackets))
        )
        self.is_only_that = self.is_placeholder and len(sentences(text)) < 2
        self.withdraws = bool(_WITHDRAWN.search(text))  # As "[redacted]" does.
        self.has_words = has_words(text)


def starts_as_output(text: str) -> bool:
    return bool(_OUTPUT_LABEL.match(text))


def instructs(text: str) -> bool:
    return bool(_DIRECTIVE.search(text))


def mentions_summary(text: str) -> bool:
    return bool(_SUMMARY.search(text))


def has_summary_heading(text: str, following: str = "") -> bool:
    """Return whether such a heading starts in `text`, or with the first word of `following`."""
    found = _SUMMARY_HEADING.search(text + following)
    return found is not None and not has_words((text + following)[len(text) : found.start()])


def has_words(text: str) -> bool:
    return bool(_WORD.search(text))


def is_reasoning(text: str) -> bool:
    return bool(_THOUGHT.fullmatch(text.strip()))


def drops_reasoning(old: str, new: str) -> bool:
    """Return whether `new` is `old` without the reasoning that it has between tags."""
    kept, blocks = _THOUGHT.subn(" ", old)
    return bool(blocks) and kept.split() == _EMPTY_THOUGHT.sub(" ", new).split()


def without_stamps(text: str, system: bool) -> str:
    """Return `text` with one sign for each clock reading, and for each id that names no thing.

    "Current time: 09:41" has a stamp. "The shop closes at 17:00" has a value.
    """

    def lead(found: re.Match[str]) -> str:
        return _SENTENCE_END.split(found.string[max(found.start() - 80, 0) : found.start()])[-1]

    def time(found: re.Match[str]) -> str:
        words = _DATE.sub("", lead(found))
        dated = words != lead(found)
        if dated:  # As in "Tuesday, 29 December at 09:41".
            words = re.sub(r"\bat\W*$", "", words)
        if has_words(words):
            clock = _CLOCK.search(words) or (system and found["seconds"])
        else:  # As in a log, and not as in a list of appointments.
            alone = not has_words(
                _ZONE.sub("", found.string[found.end() : found.end() + 80].partition("\n")[0])
            )
            clock = found["seconds"] or "[" in words or "(" in words or alone
        if _BARE_TIME.fullmatch(words):  # The lines above tell what time it is.
            words = found.string[max(found.start() - 80, 0) : found.start()].replace("reminder", "")
        return "\0" if clock and not _APPOINTED.search(f" {words}") else found[0]

    def name(found: re.Match[str]) -> str:
        return found[0] if _VALUED_ID.search(lead(found)[-24:]) else "\0"

    return _ID.sub(name, _LABELLED_ID.sub("\\1\0", _TIME.sub(time, text)))


def sentences(text: str) -> list[str]:
    return list(filter(None, map(str.strip, _SENTENCE_END.split(text))))


def only_lacks(old: str, new: str, system: bool) -> list[str]:
    """Return the sentences that `new` lacks, or none if more differs than those and stamps."""
    before, after = (
        {without_stamps(sentence, system): sentence for sentence in sentences(text)}
        for text in (old, new)
    )
    return (
        [] if after.keys() - before.keys() else [before[key] for key in before if key not in after]
    )


def rewords(old: str, new: str) -> bool:
    """Return whether a sentence of `new` is one of `old` with other words, as "Age: 19" is."""
    before = [_WORD.findall(sentence) for sentence in _outermost(old, new)]
    for sentence in _outermost(new, old):
        words = _WORD.findall(sentence)
        if len(words) < 2 or _REMOVAL.search(sentence):
            continue
        for other in before:
            head = len(commonprefix([words, other]))
            tail = len(commonprefix([words[head:][::-1], other[head:][::-1]]))
            if max(len(words), len(other)) - head - tail <= min(head + tail, _VALUE_WORDS):
                return True
    return False


def reorders(old: str, new: str, *, system: bool) -> bool:
    """Return whether the texts list the same items, such as tools, in another order."""
    if len(old) != len(new):
        return False
    end = len(old) - len(commonprefix([old[::-1], new[::-1]]))
    splits = [_TOOL_ITEM, *_ITEMS] if system else [_TOOL_ITEM]
    return any(_permutes(split.split(old[:end]), split.split(new[:end])) for split in splits)


def _outermost(text: str, other: str) -> list[str]:
    """Return the first and the last few sentences of `text` that `other` lacks."""
    own = [sentence for sentence in sentences(text) if sentence not in other]
    return own if len(own) <= 8 else own[:4] + own[-4:]


def _permutes(old: list[str], new: list[str]) -> bool:
    """The last item of each list is cut short, by the same text."""
    same = len(commonprefix([old, new]))
    old, new = old[same:], new[same:]
    if len(old) != len(new) or len(old) < 2 or min(map(len, old[:-1])) < _ITEM_CHARS:
        return False
    before, after = Counter(old[:-1]), Counter(new[:-1])
    lost, gained = list((before - after).elements()), list((after - before).elements())
    if len(lost) != 1 or not (lost[0].startswith(new[-1]) and gained[0].startswith(old[-1])):
        return False
    return lost[0][len(new[-1]) :] == gained[0][len(old[-1]) :]
