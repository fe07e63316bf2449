import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # Transformers makes a large heap, which each collection searches.

if not torch.cuda.is_available():
    torch.set_num_threads(1)  # The servers under test need the other cores.


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-backend",
        metavar="NAME",
        help="run the server tests on the GPU, in float16, with this attention backend",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    on_gpu = config.getoption("--gpu-backend")
    for item in items:
        if not item.get_closest_marker("xdist_group"):  # A file's tests share their servers.
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("cpu_only") and on_gpu:
            item.add_marker(pytest.mark.skip(reason="tests the CPU mode"))
        if item.get_closest_marker("ranks") and on_gpu and torch.cuda.device_count() < 2:
            item.add_marker(pytest.mark.skip(reason="needs two GPUs"))


@pytest.fixture(scope="session")
def traces():
    """A folder with swe-agent.jsonl and tau-airline.jsonl; docs/benchmarks.md describes them."""
    folder = Path(os.environ.get("SCR_TRACES", ""))
    if not (folder / "swe-agent.jsonl").exists():
        pytest.skip("SCR_TRACES does not name a folder with the agent traces")
    return folder


@pytest.fixture(scope="session")
def lab(request, tmp_path_factory):
    from support.servers import Lab

    return Lab(tmp_path_factory.mktemp("models"), request.config.getoption("--gpu-backend"))


@pytest.fixture(scope="session")
def tiny(lab):
    with lab.serve() as running:
        yield running


@pytest.fixture(scope="session")
def smol(lab):
    """SmolLM2, started the way that users start it. That is slow, so one file has all its tests."""
    from huggingface_hub import snapshot_download

    from scr.config import DEFAULT_MODEL

    model = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    flags = ["--enable-metrics", "--scr-log-requests", "--scr-max-sessions", 500]
    with lab.serve(*flags, model=model, fork=False) as running:
        yield running


@pytest.fixture
def editor(request):
    from scrbench.edits import Editor

    return Editor(request.node.nodeid)
