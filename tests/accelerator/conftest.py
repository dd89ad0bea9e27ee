"""These run in a pytest of their own, which `tests/device/test_accelerator.py` starts."""

import os

import pytest
from support.fixtures import no_hook_is_left_installed, recorded  # noqa: F401

DEVICE = os.environ.get("TEST_DEVICE")
collect_ignore_glob = [] if DEVICE else ["*"]
collect_ignore = ["test_nvidia.py"] if DEVICE == "lag" else ["test_rules.py"]


@pytest.fixture(autouse=True)
def no_rule_of_the_device_is_broken():
    from support import accelerator

    accelerator.prepare()
    before = accelerator.IS_REAL or accelerator.lag.count("violations")
    yield
    assert accelerator.IS_REAL or accelerator.lag.count("violations") == before
