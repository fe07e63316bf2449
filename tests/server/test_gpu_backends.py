"""The GPU backends' own code, on spliced batches, with PyTorch in place of their kernels."""

import pytest

pytestmark = [pytest.mark.release, pytest.mark.cpu_only]


@pytest.mark.parametrize(
    ("backend", "page_size", "class_name"),
    [
        ("fa3", 1, "FlashAttentionBackend"),
        ("fa4", 128, "FlashAttentionBackend"),
        ("flashinfer", 1, "FlashInferAttnBackend"),
        ("trtllm_mha", 64, "TRTLLMHAAttnBackend"),
    ],
)
def test_spliced_batches_equal_the_oracle(lab, editor, backend, page_size, class_name):
    flags = ["--prefill-attention-backend", "torch_native", "--page-size", page_size]
    flags += ["--decode-attention-backend", "scr_cpu", "--chunked-prefill-size", 256]
    flags += ["--max-running-requests", 2, "--context-length", 2048]
    env = {"TEST_PATCH": "support.gpu_kernels:install", "TEST_BACKEND": backend}
    with lab.serve(*flags, env=env, interpret=True) as running:
        assert f"{class_name}.forward_extend" in running.server.output()
        running.run_chain(8)

        # Two requests in one batch, with more gaps than the backend's buffers have rows.
        session = running.session()
        blocks = [[editor.text(70) for _ in range(4)] for _ in range(2)]
        for own in blocks:
            session.send([token for block in own for token in block])
        prompts = [[token for block in own[::-1] for token in block] + [5] * 16 for own in blocks]
        reports = session.send_together(prompts, scr={"repair_tokens": 3})
        assert [len(report.spans) for report in reports] == [4, 4]
        computed = sum(report.computed_tokens for report in reports)
        assert f"#new-seq: 2, #new-token: {computed}," in running.server.output()
