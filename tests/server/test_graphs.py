"""A batch with spans replays the `breakable` prefill graph, if the self-check proves it."""

import re

import pytest

GRAPHS = ["--cuda-graph-backend-prefill", "breakable", "--cuda-graph-bs-prefill", 48, 128, 256]


def serve(lab, *flags, family="llama", patch="support.graphs:install"):
    env = {} if lab.gpu_backend else {"TEST_PATCH": patch}
    return lab.serve(*GRAPHS, *flags, model=lab.model(family), env=env)


def replays_an_edit(running, editor):
    """Four gaps of 100 tokens in all. The oracle holds the answer to their positions."""
    session, (a, b, c) = running.session(), (editor.text(120) for _ in range(3))
    session.send(editor.text(30) + a + editor.text(30) + b + editor.text(30) + c)
    logged = len(running.server.output())
    report = session.send(a + b + c, scr={"repair_tokens": 28, "mention_tokens": 0})
    assert (len(report.spans), report.computed_tokens) == (3, 100)
    passes = re.findall(r"Prefill batch.* graph: (\w+)", running.server.output()[logged:])
    return passes[-1] == "True"


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5", marks=pytest.mark.release)])
def test_a_replayed_pass_gets_the_gaps_and_their_positions(lab, editor, family):
    with serve(lab, "--scr-hybrid-prefix", "reuse", family=family) as running:
        assert replays_an_edit(running, editor)
        running.run_chain(8)


@pytest.mark.cpu_only
def test_a_graph_that_differs_is_bypassed_with_a_warning(lab, editor):
    with serve(lab, patch="support.faults:graphs_ignore_positions") as running:
        assert "will not replay the prefill graph: layer 0's keys" in running.server.output()
        assert not replays_an_edit(running, editor)


def test_the_flag_turns_it_off(lab, editor):
    with serve(lab, "--scr-prefill-graphs", "off") as running:
        assert not replays_an_edit(running, editor)
