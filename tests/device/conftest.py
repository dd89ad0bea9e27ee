import pytest
from support.cuda import Cuda
from support.fixtures import no_hook_is_left_installed, recorded  # noqa: F401

from unstall.capture.devices import simulated


@pytest.fixture
def cuda(no_hook_is_left_installed):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        stand_in = Cuda(patch)
        yield stand_in
    assert stand_in.violations == []


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(simulated, "device", simulated.SimulatedDevice())
    return simulated.device
