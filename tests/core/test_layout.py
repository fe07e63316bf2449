"""Imports run one way, and mypy sees every call to the cache."""

import ast
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGIN = ROOT / "patches" / "scr_sglang"
MODULES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root, package in (
        (ROOT, "scr"),
        (ROOT / "kernels", "scr_kernels"),
        (PLUGIN.parent, "scr_sglang"),
    )
    for path in (root / package).rglob("*.py")
}
# Each may import only those after it.
ORDER = ["scr_sglang.scheduler", "scr_sglang.forward", "scr_sglang.memory", "scr_sglang.support"]
ORDER += ["scr_sglang.compat", "scr_sglang.seams"]


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def within(module, *packages):
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        ("scr", ["scr_sglang", "scr_kernels", "sglang", "torch"]),
        ("scr_kernels", ["scr", "scr_sglang", "sglang"]),
        ("scr_sglang.api", ORDER[:3]),
        *((package, [*ORDER[:place], "scr_sglang.api"]) for place, package in enumerate(ORDER)),
    ],
)
def test_imports_run_one_way(package, barred):
    modules = [module for module in MODULES if within(module, package)]
    assert modules
    assert [(m, name) for m in modules for name in imports(m) if within(name, *barred)] == []


def test_no_module_imports_itself_through_others():
    graph = {module: set(imports(module)) & MODULES.keys() for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_the_cache_is_reached_only_through_its_typed_accessor():
    users = [path.name for path in PLUGIN.rglob("*.py") if ".tree_cache" in path.read_text()]
    assert users == ["cache.py"]


def test_mypy_catches_a_wrong_call_from_each_scheduler_module(tmp_path):
    pytest.importorskip("mypy")
    call, arguments, planted = re.compile(r"(\bcache|cache_of\(\w+\))\.(?=[a-z])"), [], set()
    for number, path in enumerate((PLUGIN / "scheduler").rglob("*.py")):
        wrong, count = call.subn(r"\1.no_", path.read_text())
        if count:
            (tmp_path / f"{number}.py").write_text(wrong)
            planted.add(str(path.relative_to(ROOT)))
            arguments += ["--shadow-file", path.relative_to(ROOT), tmp_path / f"{number}.py"]
    if (ROOT / ".mypy_cache").exists():  # Reading torch takes a minute.
        shutil.copytree(ROOT / ".mypy_cache", tmp_path / "cache")
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", *arguments]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert len(planted) >= 8
    assert (
        set(re.findall(r'(?m)^(\S+?):\d+: error: "ScrCache" has no attribute', output)) == planted
    )
