"""Run the command `scr replay`."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from scr.config import DEFAULT_MODEL, InvalidInputError, Settings
from scr.flags import add_flags, given_flags
from scr.flops import FlopModel
from scr.planning.plan import MAX_MOVES, UNLIMITED_MOVES
from scr.profile import Profile
from scr.replay.analysis import Analysis, Limits
from scr.replay.entry import Notes
from scr.replay.live import LiveServer
from scr.replay.log import read_log
from scr.replay.page import Page
from scr.replay.render import Renderer
from scr.replay.totals import Totals
from scr.tables import table
from scr.text import printable

JSON_VERSION = 1
_MAX_POOL_TOKENS = 1 << 26
_SESSIONS_WITHOUT_A_POOL = 1024  # Nothing else bounds the memory then.
_ANCHORS_WITHOUT_A_SERVER = 1 << 60
_SETTINGS = (
    "reuse",
    "context_edits",
    "max_spans",
    "min_span_tokens",
    "repair_tokens",
    "mention_tokens",
    "tail_tokens",
    "span_end_tokens",
    "max_staleness",
    "anchor_gib",
    "hybrid_prefix",
    "max_sessions",
    "session_header",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scr replay", description="What Suffix Cache Reuse would save on logged requests."
    )
    add = parser.add_argument
    text = "files or folders of requests, logs or sessions; default: standard input"
    add("logs", nargs="*", default=["-"], metavar="LOG", help=text)
    add("--model", help=f"a hub name or a folder; default: the server's, or {DEFAULT_MODEL}")
    add("--json", action="store_true", help="print totals and every turn as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page; it quotes the text at each edit")
    add("--url", help="also send the requests to this `scr serve`; its key is SGLANG_API_KEY")
    add("--pool-tokens", type=int, metavar="N", help="model a KV pool of this size, and eviction")
    add("--kv-cache-dtype", choices=MAX_MOVES, default="bfloat16", help="sets the move limit")
    add("--context-length", type=int, metavar="N", help="default: the server's, or the model's")
    text = "the same as --scr-context-edits: also show what the policy saves"
    add("--context-edits", dest="context_edits", action="append", metavar="POLICY", help=text)
    add_flags(parser, _SETTINGS)
    return parser


def _settings(args: argparse.Namespace, live: LiveServer | None) -> Settings:
    """Return the settings: those of flags first, then a live server's, then the environment's."""
    served = {name: live.info["scr"][name] for name in _SETTINGS} if live else {}
    for name, sized in ("repair_tokens", "sizes_repair"), ("mention_tokens", "sizes_mentions"):
        if live and live.info["scr"][sized]:
            del served[name]  # Setting it would fix it for every kind of edit.
    settings = Settings.load(**served | given_flags(args))
    if args.pool_tokens or "max_sessions" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"max_sessions": _SESSIONS_WITHOUT_A_POOL})


def _limits(dtype: str, settings: Settings, profile: Profile, live: LiveServer | None) -> Limits:
    """Return a live server's, or else those of a GPU whose anchors never run out."""
    if live:
        own = live.info["scr"]
        flops = FlopModel(**own["flops"]) if own["flops"] else None
        return Limits(own["max_moves"], own["anchor_tokens"], flops)
    if not profile.rotates:
        return Limits(UNLIMITED_MOVES, 0, profile.flops)
    anchors = _ANCHORS_WITHOUT_A_SERVER if settings.anchor_bytes(dtype) else 0
    return Limits(MAX_MOVES[dtype], anchors, profile.flops)


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.logs == ["-"] and sys.stdin.isatty():
        parser.error("name a log, or pipe one in")
    if args.html and not args.html.parent.is_dir():
        parser.error(f"--html: there is no folder {args.html.parent}")
    if args.html and args.html.resolve() in (Path(log).resolve() for log in args.logs):
        parser.error("--html would overwrite the log")
    if args.pool_tokens is not None and not 0 < args.pool_tokens <= _MAX_POOL_TOKENS:
        parser.error(f"--pool-tokens must be from 1 to {_MAX_POOL_TOKENS:,}")
    if args.context_length is not None and args.context_length < 1:
        parser.error("--context-length must be positive")
    live = LiveServer(args.url) if args.url else None
    settings = _settings(args, live)
    model = args.model or (live.info["model_path"] if live else DEFAULT_MODEL)
    notes = Notes()
    renderer = Renderer(model, notes)
    notes.keeps_images = renderer.counter is not None
    context = args.context_length or (live.context if live else None)
    totals, page = Totals(renderer.profile.flops), Page()

    warnings, rendered = list(_about(model, renderer.profile)), 0
    limits = _limits(args.kv_cache_dtype, settings, renderer.profile, live)
    analysis = Analysis(renderer, settings, limits, args.pool_tokens, context)
    with tempfile.TemporaryFile("w+") as rows:  # So that an error leaves no half of a document.
        for outcome in analysis.outcomes(read_log(args.logs, notes, settings), notes):
            rendered += "unedited" in outcome.reports and "messages" not in outcome.entry.body
            if live:
                outcome.reports["live"] = live.report(outcome, renderer)
            row = totals.add(outcome)
            if args.json:
                rows.write(("\n" if totals.requests == 1 else ",\n") + json.dumps(row))
            if args.html:
                page.add(outcome)
        warnings += [*notes, *renderer.folding.warnings()]
        if rendered:
            warnings.append(f"{rendered:,} requests are rendered prompts, which no policy can edit")
        for warning in warnings:
            print(f"scr: {printable(warning)}", file=sys.stderr)
        if not totals.requests:
            raise InvalidInputError("; ".join(["the log holds no requests", *list(notes)[:1]]))
        if args.html:
            names = ", ".join(Path(log).name for log in args.logs[:3])
            page.write(args.html, f"{names} on {model}", totals)
        if not args.json:
            return _print(model, settings, totals)
        head = {"version": JSON_VERSION, "model": model, "requests": totals.requests}
        head |= {"computed_tokens": totals.tokens, "modelled_flops": totals.flops or None}
        head |= {"by_edit": totals.by_edit, "usage": totals.usage or None}
        head |= {"reuse": settings.reuse, "warnings": warnings}
        sys.stdout.write(json.dumps(head).removesuffix("}") + ', "turns": [')
        rows.seek(0)
        shutil.copyfileobj(rows, sys.stdout)
        print("\n]}")


def _about(model: str, profile: Profile) -> Iterator[str]:
    if profile.refused:
        causes = " and ".join(profile.refused)
        yield f"{model} is refused by the server for {causes}, so nothing would be saved on it"
    if profile.flops is None:
        yield f"the FLOP model does not cover {model}, so only tokens are counted"


def _print(model: str, settings: Settings, totals: Totals) -> None:
    turns = [["request", "session", "prompt", "prefix cache", "SCR", "reason"]]
    for row in totals.costliest():
        counts = [row["prompt_tokens"], *(row[arm]["computed_tokens"] for arm in ("prefix", "scr"))]
        names = str(row["request"]), printable(row["session"])[:32]
        turns.append([*names, *(f"{count:,}" for count in counts), row["scr"]["reason"] or ""])
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{totals.requests:,} requests on {printable(model)} (reuse: {settings.reuse})")
    if compared := totals.against_usage():
        console.print(compared)
    for header, *body in (totals.table(), totals.edit_table()):
        console.print("", table(header, body))
    console.print("\nThe turns that cost SCR most, with the tokens computed")
    console.print(table(turns[0], turns[1:]))
