"""The command line, up to the point where SGLang takes over."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from scr.config import DEFAULT_MODEL
from scr_sglang.launch import prepare


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        yield


def test_defaults(capsys):
    flags = " ".join(prepare(["--device", "cpu", "--scr-max-spans", "3"]))
    assert f"--model-path {DEFAULT_MODEL}" in flags
    assert "--radix-cache-backend scr" in flags
    assert "--dtype float32" in flags
    assert os.environ["SCR_MAX_SPANS"] == "3"
    assert "portable CPU mode" in capsys.readouterr().err


@pytest.mark.parametrize("given", [["mine"], ["--model", "mine"], ["--model-path=mine"]])
def test_the_users_model_wins(given):
    flags = prepare([*given, "--device", "cuda"])
    assert DEFAULT_MODEL not in flags
    assert "--dtype" not in flags


def test_a_config_file_wins_over_defaults(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("model-path: mine\ndevice: cpu\ndtype: bfloat16\n")
    flags = prepare(["--config", str(config)])
    assert not {"--model-path", "--dtype"} & set(flags)
    assert "--attention-backend" in flags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scr-max-spans", "99"], "--scr-max-spans"),
        (["--scr-spans", "1"], "unknown flag --scr-spans"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--radix-cache-backend", "other"], "selects another cache"),
        (["--radix-cache", "other"], "selects another cache"),
        (["--scr-disable", "--radix-cache-backend", "scr"], "--scr-disable conflicts with --radix"),
        (["--radix-cache-b=scr", "--scr-disable"], "--scr-disable conflicts with --radix"),
    ],
)
def test_bad_flags_are_named(flags, message, capsys):
    with pytest.raises(SystemExit):
        prepare(flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", [b"radix-cache-backend: scr\n", b"\xef\xbb\xbf\r\nradix_cache_backend: 'scr'\r\n"]
)
def test_a_config_file_that_selects_the_plugin_conflicts_with_disabling_it(
    tmp_path, capsys, content
):
    (config := tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(SystemExit):
        prepare(["--scr-disable", "--config", str(config)])
    assert "--scr-disable conflicts with --radix-cache-backend scr" in capsys.readouterr().err


def test_the_images_host_is_only_a_default(tmp_path):
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    entry = json.loads(dockerfile.partition("ENTRYPOINT")[2])
    assert entry[:2] == ["scr", "serve"]

    def started(*words):
        return " ".join(prepare([*entry[2:], *map(str, words), "--device", "cuda"]))

    (config := tmp_path / "config.yaml").write_text("host: 127.0.0.1\n")
    assert "--host 0.0.0.0 --model-path mine" in started("mine")
    for own in (["--host", "127.0.0.1"], ["--host=127.0.0.1"], ["--config", config]):
        assert "0.0.0.0" not in started("mine", *own)


def test_the_core_imports_neither_sglang_nor_torch():
    code = (
        "import importlib, pkgutil, sys, scr\n"
        "for m in pkgutil.walk_packages(scr.__path__, 'scr.'):\n"
        "    m.name.endswith('__main__') or importlib.import_module(m.name)\n"
        "print({'sglang', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
