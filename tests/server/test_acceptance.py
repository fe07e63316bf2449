"""The acceptance command, small."""

import pytest
from support.servers import forker

import acceptance

pytestmark = pytest.mark.cpu_only


def verdicts(tmp_path, **env):
    def spawn(flags, own, log):
        return forker(False)(flags, {**own, **env}, log)

    out = tmp_path / "report.md"
    status = acceptance.main(["--out", str(out), "--", "--device", "cpu"], spawn)
    rows = [line.strip("| ").split(" | ") for line in out.read_text().splitlines()[4:]]
    return status, {check: (measured, result) for check, measured, *_, result in rows}


@pytest.mark.skipif(acceptance.GPU, reason="with a GPU it runs at full size")
@pytest.mark.slow
def test_it_passes_and_can_fail(lab, tmp_path, monkeypatch):
    status, rows = verdicts(tmp_path)
    assert status == 0
    assert [result for _, result in rows.values()].count("pass") == 3
    assert "an append's time" in rows["tiny, edit 16 in 256"][0]

    monkeypatch.setattr(acceptance, "FAMILIES", {"dense": "llama"})
    status, rows = verdicts(tmp_path, TEST_PATCH="support.faults:wrong_layout")
    measured, result = rows["oracle chain, dense, graphs off"]
    assert (status, result) == (1, "FAIL")
    assert "failed its rotation self-check" in measured
