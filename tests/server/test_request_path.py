"""docs/architecture.md tells the truth about a request's path, and about adding a pool."""

import ast
import re

import pytest
from support.servers import ROOT

PLUGIN = ROOT / "patches/scr_sglang"


def section(title):
    return (ROOT / "docs/architecture.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]


@pytest.mark.cpu_only
def test_the_steps_name_the_modules_in_the_order_in_which_an_edit_meets_them(lab, editor):
    paths = re.findall(r"`([a-z_/]+)\.py`", section("One request"))
    named = [("" if p.startswith("scr/") else "scr_sglang.") + p.replace("/", ".") for p in paths]
    a, b, c = (editor.text(200) for _ in range(3))
    with lab.serve(env={"TEST_PATCH": "support.tracing:install"}, reuse=None) as running:
        fields = {"model": "any", "session_id": "one", "max_tokens": 2}
        running.client.post("/v1/completions", prompt=a + b + c, **fields)
        edit = running.client.post("/v1/completions", prompt=a + c + [7], rid="traced", **fields)
        assert edit.json()["sglext"]["scr"]["spans"]
        met = sorted(
            (int(t), m) for t, m in re.findall(r"met (\d+) (\S+)", running.server.output())
        )
    assert len(named) > 15
    assert [module for module in dict.fromkeys(m for _, m in met) if module in named] == named


def test_the_recipe_for_a_pool_lists_what_the_pools_override():
    listed = {"Component": set(), "Hold": set()}
    for base, names in re.findall(r"(?m)^\| `(\w+)` \| (.*?) \|", section("Where a new pool goes")):
        listed[base] |= set(re.findall(r"\w+", names))
    files = [*PLUGIN.glob("memory/*.py"), PLUGIN / "request/reservation.py"]
    classes = [n for f in files for n in ast.parse(f.read_text()).body if type(n) is ast.ClassDef]

    def methods(node):
        return {n.name for n in node.body if type(n) is ast.FunctionDef} - {"__init__"}

    for base, names in listed.items():
        (parent,) = (node for node in classes if node.name == base)
        own = [node for node in classes if any(ast.unparse(b).startswith(base) for b in node.bases)]
        assert len(own) == 3
        assert names == methods(parent) & set().union(*map(methods, own))
