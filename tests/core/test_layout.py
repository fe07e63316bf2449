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
# From the top down. A package may import only those of later rows.
CORE = [
    ["cli", "agent", "replay", "status"],
    ["audit", "editing", "simulation"],
    ["identity"],
    ["sessions"],
    ["planning"],
    ["naming"],
    ["records"],
    ["pages"],
]
IN_PLUGIN = [["api", "scheduler"], ["forward"], ["memory"], ["request"], ["support"], ["releases"]]
LAYERS = {"scr": CORE, "scr_sglang": IN_PLUGIN}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def within(module, *packages):
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def reachable(module):
    """All that it imports, also through modules that are in no package."""
    found, pending = set(), [module]
    while pending:
        new = set(imports(pending.pop())) - found
        found |= new
        pending += new & MODULES.keys()
    return found


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        ("scr", ["scr_sglang", "scr_kernels", "sglang"]),
        ("scr_kernels", ["scr", "scr_sglang", "sglang"]),
        ("scr_sglang.api", [f"scr_sglang.{name}" for name in ("forward", "memory", "request")]),
        *(
            (
                f"{top}.{name}",
                [f"{top}.{n}" for above in rows[: place + 1] for n in above if n != name],
            )
            for top, rows in LAYERS.items()
            for place, row in enumerate(rows)
            for name in row
        ),
    ],
)
def test_imports_run_one_way(package, barred):
    modules = [module for module in MODULES if within(module, package)]
    assert modules
    assert [(m, name) for m in modules for name in reachable(m) if within(name, *barred)] == []


def test_the_core_imports_no_torch():
    modules = [module for module in MODULES if within(module, "scr")]
    assert [m for m in modules if any(within(name, "torch") for name in imports(m))] == []


def test_the_cores_own_modules_import_none_of_its_packages():
    packages = [f"scr.{name}" for row in CORE for name in row]
    shared = [m for m in MODULES if within(m, "scr") and not within(m, "scr.__main__", *packages)]
    assert "scr.spans" in shared
    assert [(m, name) for m in shared for name in imports(m) if within(name, *packages)] == []


@pytest.mark.parametrize("top", LAYERS)
def test_every_package_has_its_place_and_the_manual_has_the_same_order(top):
    names = [name for row in LAYERS[top] for name in row if name != "cli"]
    folders = {path.parent.name for path in MODULES[top].parent.glob("*/__init__.py")}
    assert folders - {"cpu"} == set(names)
    manual = (ROOT / "docs/architecture.md").read_text()
    table = manual.split(f"{top}/` | job |")[1].split("\n\n")[0]
    assert re.findall(r"`(\w+)/`", table) == names


def test_a_request_meets_the_pools_only_as_components():
    pools = [f"scr_sglang.memory.{name}" for name in ("entries", "states", "windows")]
    users = {m for m in MODULES if any(within(name, *pools) for name in imports(m))}
    assert {m for m in users if within(m, "scr_sglang.scheduler", "scr_sglang.forward")} == {
        "scr_sglang.scheduler.refresh.hybrid",
        "scr_sglang.scheduler.selfcheck.probe",
    }


def test_no_module_imports_itself_through_others():
    graph = {module: set(imports(module)) & MODULES.keys() for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_the_cache_is_reached_only_through_its_typed_accessor():
    users = [path.name for path in PLUGIN.rglob("*.py") if ".tree_cache" in path.read_text()]
    assert users == ["cache.py"]


def test_mypy_catches_a_wrong_call_from_each_scheduler_module(tmp_path):
    pytest.importorskip("mypy")
    call, arguments, planted = (
        re.compile(r"(?<![.\w])(cache|cache_of\(\w+\))\.(?=[a-z])"),
        [],
        set(),
    )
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
