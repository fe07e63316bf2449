"""The GPU backends beyond the launch matrix: a real trace, batches, and chosen backends."""

import pytest

from scrbench.workloads import from_trace

pytestmark = [pytest.mark.cpu_only, pytest.mark.xdist_group("cards")]
slow = pytest.mark.slow


def serve(lab, card, flags, family="llama"):
    flags = [*flags.split(), "--chunked-prefill-size", 256, "--max-running-requests", 2]
    return lab.serve(*flags, "--context-length", 2048, model=lab.model(family), card=card)


@slow
def test_a_real_trace_on_flashinfer_with_the_triton_kernel(lab, traces):
    with lab.serve("--max-total-tokens", 65536, card=80) as running:
        assert "FlashInferAttnBackend.forward_extend" in running.server.output()
        assert "relocating with TritonRelocator" in running.server.output()
        (script,), session = (
            from_trace(traces / "swe-agent.jsonl", running.model),
            running.session(),
        )
        stock = [running.client.generate(p, 1, cache_salt="stock").report for p in script.turns]
        ours = [session.send(prompt, 1) for prompt in script.turns]
    computed = [sum(report.computed_tokens for report in own) for own in (ours, stock)]
    print(f"{computed[0]} of {computed[1]} tokens computed")
    assert computed[0] <= 0.35 * computed[1]


@pytest.mark.parametrize(
    ("card", "flags", "class_name"),
    [
        (90, "", "FlashAttentionBackend"),
        pytest.param(100, "--attention-backend flashinfer", "FlashInferMLAAttnBackend", marks=slow),
        pytest.param(100, "", "TRTLLMMLABackend", marks=slow),
    ],
)
def test_latent_attention(lab, editor, card, flags, class_name):
    with serve(lab, card, flags, "deepseek_v3") as running:
        assert f"{class_name}.forward_extend" in running.server.output()
        running.run_chain(4, size=300, new_tokens=2)

        # A first chunk whose only gap has no prefix, which a backend could take for a plain one.
        session, old = running.session(), editor.text(200)
        session.send(old, 1)
        report = session.send(editor.text(256) + old[1:], 1, scr={"repair_tokens": 0})
        assert report.spans[0].target == 256


APART = "--prefill-attention-backend flashinfer --decode-attention-backend fa3"


@pytest.mark.parametrize(
    ("card", "flags", "class_name"),
    [
        (80, "", "FlashInferAttnBackend"),
        pytest.param(90, "", "FlashAttentionBackend", marks=slow),
        pytest.param(100, "", "TRTLLMHAAttnBackend", marks=slow),
        # On sm_120 it has another kernel.
        pytest.param(120, "--attention-backend trtllm_mha", "TRTLLMHAAttnBackend", marks=slow),
        pytest.param(90, "--attention-backend trtllm_mha", "TRTLLMHAAttnBackend", marks=slow),
        pytest.param(100, "--attention-backend fa4", "FlashAttentionBackend", marks=slow),
        pytest.param(90, APART, "FlashInferAttnBackend", marks=slow),
    ],
)
def test_spliced_batches_equal_the_oracle(lab, editor, card, flags, class_name):
    with serve(lab, card, flags) as running:
        assert f"{class_name}.forward_extend" in running.server.output()
        running.run_chain(4, size=400, new_tokens=2)

        # Two requests in one batch, with more gaps than the backend's buffers have rows.
        session = running.session()
        blocks = [[editor.text(70) for _ in range(4)] for _ in range(2)]
        for own in blocks:
            session.send([token for block in own for token in block])
        prompts = [[token for block in own[::-1] for token in block] + [5] * 16 for own in blocks]
        reports = session.send_together(prompts, scr={"repair_tokens": 3, "mention_tokens": 0})
        assert [len(report.spans) for report in reports] == [4, 4]
        computed = sum(report.computed_tokens for report in reports)
        assert f"#new-seq: 2, #new-token: {computed}," in running.server.output()


@slow
@pytest.mark.parametrize(("card", "family"), [(90, "gpt_oss"), (100, "gemma4"), (100, "gpt_oss")])
def test_a_sliding_window_pool(lab, card, family):
    with serve(lab, card, "", family) as running:
        running.run_chain(4, size=500, new_tokens=2)
