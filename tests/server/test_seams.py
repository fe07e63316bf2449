"""Fails, naming the function, when SGLang changes something that the plugin hooks or overrides.

After reading the change, record it: `python -m support.seams > tests/server/seams/VERSION.json`.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release


def test_signatures_are_those_that_were_read(lab):
    current = json.loads(subprocess.check_output([sys.executable, "-m", "support.seams"]))
    file = Path(__file__).parent / "seams" / f"{current['version']}.json"
    if not file.exists():  # A new release is held against the newest that is known.
        file = max(file.parent.iterdir())
    known = json.loads(file.read_text())["signatures"]
    changed = {
        name: f"({known.get(name)}) is now ({signature})"
        for name, signature in current["signatures"].items()
        if known.get(name) != signature
    }
    assert not changed, f"SGLang {current['version']} differs from {file.stem}: {changed}"
