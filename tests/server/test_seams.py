"""Fails, naming it, when SGLang changes something that the plugin hooks, overrides or guards.

After reading the change, record it: `python -m support.seams > tests/server/seams/VERSION.json`.
"""

import json
import re
from pathlib import Path

import pytest

from scr_sglang.api.routes import ROUTES
from scr_sglang.support.flags import GUARDED

pytestmark = pytest.mark.release


RECORDED = {
    file.stem: json.loads(file.read_text()) for file in Path(__file__).parent.glob("seams/*")
}


@pytest.fixture(scope="module")
def current(lab):
    return lab.call("support.seams:describe")


@pytest.fixture
def recorded(current):
    """A new release is held against the newest that is known."""
    return RECORDED.get(current["version"], RECORDED[max(RECORDED)])


def test_every_flag_is_guarded_or_known_to_be_harmless(current):
    assert not current["unclassified"]


def test_every_guard_names_a_flag(current, recorded):
    assert current["guarded"] == recorded["guarded"]
    assert {name for release in RECORDED.values() for name in release["guarded"]} == set(GUARDED)


def test_every_route_that_takes_a_body_has_been_classified(current, recorded):
    """A new one that generates belongs in `ROUTES`. Then record the release."""
    assert current["posts"] == recorded["posts"]
    known = {name for release in RECORDED.values() for name in release["posts"]}
    assert known >= ROUTES.keys()
    generating = re.compile("generate|completions|_responses_request|_messages|_chat|invocations")
    assert {name for name in known if generating.search(name)} <= ROUTES.keys()


def test_signatures_are_those_that_were_read(current, recorded):
    known = recorded["signatures"]
    changed = {
        name: f"({known.get(name)}) is now ({signature})"
        for name, signature in current["signatures"].items()
        if known.get(name) != signature
    }
    assert not changed, f"SGLang {current['version']} differs from {recorded['version']}: {changed}"
