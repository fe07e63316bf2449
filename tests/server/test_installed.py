"""The built wheel, away from the checkout, under SGLang's own command."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from unittest import mock

import pytest
from support.servers import ROOT, Running
from uv import find_uv_bin

from scr_sglang.cpu import mode
from scrbench import server as servers
from scrbench.client import Client


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "site"
    subprocess.check_call([find_uv_bin(), "build", "--wheel", "--out-dir", tmp_path, ROOT])
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", site]
    subprocess.check_call([find_uv_bin(), *install, *tmp_path.glob("*.whl")])
    return site


def test_the_wheel_has_every_file_and_the_entry_point(site):
    for root, package in ((".", "scr"), ("kernels", "scr_kernels"), ("patches", "scr_sglang")):
        wanted, found = (
            {
                path.relative_to(top)
                for path in (top / package).rglob("*.*")
                if path.suffix != ".pyc"
            }
            for top in (ROOT / root, site)
        )
        assert found == wanted
    (wheel,) = distributions(path=[str(site)])
    (plugin,) = wheel.entry_points.select(group="sglang.srt.plugins")
    assert plugin.value == "scr_sglang.plugin:register"


@pytest.mark.slow
@pytest.mark.cpu_only
def test_sglang_serve_selects_the_installed_plugin(lab, editor, site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    # What a GPU host would not need.
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        flags = [word for item in mode.enter(1).items() for word in item if word]
        env = dict(os.environ, SCR_REPAIR_TOKENS="5")
    env["PYTHONPATH"] = f"{site}:{site}/scr_sglang/cpu/standins"
    where = [sys.executable, "-c", "import scr_sglang; print(scr_sglang.__file__)"]
    assert subprocess.check_output(where, env=env, text=True).startswith(str(site))

    sglang = servers.command(os.path.join(os.path.dirname(sys.executable), "sglang"), "serve")
    flags += ["--model-path", lab.model(), "--radix-cache-backend", "scr"]
    with servers.running(flags, env, sglang) as server:
        session, old = (
            Running(lab, lab.model(), server, Client(server.url)).session(),
            editor.text(200),
        )
        session.send(old)
        assert session.send(old[50:]).spans[0].target == 5


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_scr_serve_in_an_environment_of_its_own(lab, editor, tmp_path, monkeypatch, source):
    """This installs SGLang again. From git, it takes the last commit."""
    uv, env, package = find_uv_bin(), tmp_path / "env", f"git+{ROOT.as_uri()}"
    monkeypatch.chdir(tmp_path)
    if source == "wheel":
        subprocess.check_call([uv, "build", "--wheel", "--out-dir", tmp_path, ROOT])
        (package,) = tmp_path.glob("*.whl")
    subprocess.check_call([uv, "venv", "--python", sys.executable, env])
    subprocess.check_call([uv, "pip", "install", "--python", env, package])
    serve = servers.command(str(env / "bin" / "scr"), "serve")
    with servers.running([lab.model()], {"PYTHONPATH": "", "SCR_REUSE": "all"}, serve) as server:
        Running(lab, lab.model(), server, Client(server.url)).run_chain(4)
