"""SCR computes no more than stock SGLang: not for sessions, and not for users without one."""

import pytest
from support.servers import FIXED_REPAIR

from scrbench import traffic
from scrbench.client import request_body
from traffic import FAMILIES, FLAGS


@pytest.mark.parametrize("model", FAMILIES)
def test_each_kind_is_within_its_limit(lab, model):
    with lab.serve(*FLAGS, model=lab.counting_model(FAMILIES[model])) as running:
        shares = {
            kind.__name__: (max(traffic.compare(running.client, kind).values()), most)
            for kind, most in traffic.LIMITS[model].items()
            if kind is not traffic.mixed
        }
    assert {name: share for name, (share, most) in shares.items() if share > most} == {}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", "--max-total-tokens 4096"),
        pytest.param("llama", "--max-total-tokens 65536 --page-size 16", marks=pytest.mark.slow),
        pytest.param(
            "qwen3_5", "--max-total-tokens 8192 --max-mamba-cache-size 20", marks=pytest.mark.slow
        ),
    ],
)
def test_random_traffic_in_tight_and_roomy_pools(lab, family, flags):
    model = lab.counting_model(family)
    with lab.serve("--max-running-requests", 2, *flags.split(), model=model) as running:
        shares = traffic.compare(running.client, traffic.mixed, seed=1)
    assert shares.keys() == {"sessions", "others"}
    assert max(shares.values()) <= 1.05


def test_a_request_uses_the_prompt_of_one_that_still_decodes(tiny, editor):
    session, old = tiny.session(), editor.text(400)
    session.send(old)
    shared = old[50:] + editor.text(600)
    body = request_body(shared + editor.text(20), 600, session_id=session.id, stream=True)
    with tiny.client.http.stream("POST", "/generate", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        reply = tiny.client.generate(shared + editor.text(20), 1, session_id=session.id)
    assert reply.report.computed_tokens == 20


@pytest.mark.release
def test_longest_prefix_first_counts_spans(lab, editor):
    """The edit has no prefix in the tree, and the others have 300 tokens each."""
    with lab.serve(
        "--schedule-policy", "lpm", "--max-running-requests", 1, *FIXED_REPAIR
    ) as running:
        client, old, shared = running.client, editor.text(900), editor.text(300)
        client.generate(old, 1, session_id="edits")
        client.generate(shared, 1)
        logged = len(running.server.output())
        prompts = [shared + editor.text(9) for _ in range(4)] + [old[10:]]
        client.post(
            "/generate", **request_body([], 30, session_id="edits") | {"input_ids": prompts}
        )
        passes = [
            line for line in running.server.output()[logged:].splitlines() if "Prefill" in line
        ]
    # The first to arrive may be admitted before the others have.
    assert any("#cached-token: 826," in line for line in passes[:2])
