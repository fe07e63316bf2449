"""The GPU backends' own code, on spliced batches, with PyTorch in place of their kernels."""

import pytest

pytestmark = pytest.mark.cpu_only


def serve(lab, backend, page_size, family):
    flags = ["--prefill-attention-backend", "torch_native", "--page-size", page_size]
    flags += ["--decode-attention-backend", "scr_cpu", "--chunked-prefill-size", 256]
    flags += ["--max-running-requests", 2, "--context-length", 2048, "--skip-server-warmup"]
    env = {"TEST_PATCH": "support.gpu_kernels:install", "TEST_BACKEND": backend}
    return lab.serve(*flags, model=lab.model(family), env=env, interpret=True)


@pytest.mark.parametrize(
    ("backend", "page_size", "class_name"),
    [
        ("fa3", 1, "FlashAttentionBackend"),
        pytest.param("flashinfer", 1, "FlashInferMLAAttnBackend", marks=pytest.mark.slow),
        ("trtllm_mla", 64, "TRTLLMMLABackend"),
    ],
)
def test_latent_attention(lab, editor, backend, page_size, class_name):
    with serve(lab, backend, page_size, "deepseek_v3") as running:
        assert f"{class_name}.forward_extend" in running.server.output()
        running.run_chain(4, size=300, new_tokens=2)

        # A first chunk whose only gap has no prefix, which a backend could take for a plain one.
        session, old = running.session(), editor.text(200)
        session.send(old, 1)
        report = session.send(editor.text(256) + old[1:], 1, scr={"repair_tokens": 0})
        assert report.spans[0].target == 256


@pytest.mark.parametrize(
    ("backend", "page_size", "class_name"),
    [
        ("fa3", 1, "FlashAttentionBackend"),
        pytest.param("fa4", 128, "FlashAttentionBackend", marks=pytest.mark.slow),
        pytest.param("flashinfer", 1, "FlashInferAttnBackend", marks=pytest.mark.release),
        ("trtllm_mha", 64, "TRTLLMHAAttnBackend"),
    ],
)
def test_spliced_batches_equal_the_oracle(lab, editor, backend, page_size, class_name):
    with serve(lab, backend, page_size, "llama") as running:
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


@pytest.mark.parametrize(
    ("backend", "page_size", "family"),
    [
        ("fa3", 1, "gpt_oss"),
        ("trtllm_mha", 64, "gemma4"),
        pytest.param("trtllm_mha", 64, "gpt_oss", marks=pytest.mark.slow),
    ],
)
def test_a_sliding_window_pool(lab, backend, page_size, family):
    with serve(lab, backend, page_size, family) as running:
        running.run_chain(4, size=500, new_tokens=2)
