"""Planning for prompts with images."""

from itertools import groupby

import numpy as np

from scr.config import Settings
from scr.images import Image
from scr.pages.ledger import PageLedger
from scr.planning.plan import Bounds, shortest_run
from scr.planning.planner import make_plan
from scr.records.match import compare
from scr.records.record import Record
from scr.sessions.lease import Lease
from scrbench.edits import Editor

WIDE = 1 << 61


def image(name, rows, columns):
    """Two images differ only in bits that a narrower token would lose."""
    return [WIDE + (name << 48) + (rows << 40) + (columns << 32)] * (rows * columns)


def described(tokens):
    """Its images, and each token's position on the first axis."""
    images, positions, now = [], [], 0
    for token, run in groupby(tokens):
        count, grid = len(list(run)), (1, token >> 40 & 255, token >> 32 & 255)
        if token >= WIDE:
            images.append(Image(len(positions), len(positions) + count, grid))
        positions += [now] * count if token >= WIDE else range(now, now + count)
        now += max(grid) if token >= WIDE else count
    return images, positions


def planned(old, new, options, base=0):
    record = Record.fresh(np.array(old), len(old), base, np.arange(len(old) - base))
    record.images = described(old)[0]
    match = compare(record, np.array(new), shortest_run(options), described(new)[0])
    return match, make_plan(match, Bounds(len(new), base, len(new) - 1, base, 9), options)


def test_spans_hold_whole_images_and_turn_as_their_positions_do():
    reused = mentions = 0
    for seed in range(300):
        editor = Editor(seed)
        pick, name = editor.random.randrange, editor.text(1)
        steps = [
            [editor.text(pick(1, 90)) + name * pick(2), image(n, pick(1, 9), pick(2, 9))]
            for n in range(8)
        ]
        old = [token for step in steps for part in step for token in part]
        steps[pick(4)][pick(2)] = editor.random.choice([[9], image(8, pick(1, 9), pick(2, 9))])
        steps.insert(pick(8), steps.pop(pick(8)))
        new = [token for step in steps for part in step for token in [*part]] + editor.text(
            pick(20)
        )
        match, plan = planned(old, new, Settings(min_span_tokens=pick(2, 30)))
        (_, before), (images, after) = described(old), described(new)
        for span in (span for span in plan.spans if span.end > match.common):
            assert not any(
                i.start < edge < i.end for i in images for edge in (span.target, span.end)
            )
            turns = {after[at] - before[at - span.shift] for at in range(span.target, span.end)}
            assert turns == {match.rotation(span)}, seed
            reused += sum(span.target <= i.start < span.end for i in images)
        mentions += bool(plan.mention_tokens)
    assert reused > 600
    assert mentions > 10


def test_a_span_that_only_turns_is_a_move():
    text = list(range(1000, 1400))
    old, new = (text[:50] + image(1, *grid) + text[50:] for grid in ((4, 4), (2, 8)))
    options = Settings(repair_tokens=0, mention_tokens=0)
    match, plan = planned(old, new, options, base=50)
    (span,) = plan.spans
    assert (span.shift, match.rotation(span)) == (0, 4)
    # Not even if the tree has come to hold all that precedes it.
    assert not len(Lease.take(PageLedger(500, print), match, plan, span.target).borrowed)
    assert not planned(old, new, options.model_copy(update={"max_spans": 0}), base=50)[1].spans
