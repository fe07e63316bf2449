"""A spliced batch keeps each tensor on its device, and never waits for the device."""

import pytest

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def found(lab):
    return lab.call("support.fake_cuda:findings")


@pytest.mark.parametrize(
    ("pool", "launches"), [("entries", 1), ("states", 1), ("windows", 2), ("in place", 1)]
)
def test_each_pool(found, pool, launches):
    assert found[pool] == {"launches": launches, "gaps": 3}


def test_the_check_can_fail(found):
    assert found["blocking"] == "a blocking copy to the device"
    assert found["waiting"] == "a wait for the device"
    left_on_the_host = [finding for name, finding in found.items() if name.startswith("host ")]
    assert left_on_the_host == ["the host and the device are mixed"] * 5
