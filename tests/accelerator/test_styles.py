"""Jobs train as they do without unstall, and their steps are seen."""

import importlib.util

import pytest
from accelerator.styles import BATCHES, EPOCHS, NEED_CUDA, STYLES, weights_after
from support.accelerator import DEVICE, IS_REAL

STEPS_BEFORE_THE_LOOP = 5  # to warm a graph up, and to capture it


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("style", [style for style in STYLES if IS_REAL or style not in NEED_CUDA])
def test_a_job_is_unchanged_and_seen(recorded, style):
    if style in ("lightning", "transformers") and importlib.util.find_spec(style) is None:
        pytest.skip(f"{style} is not installed")
    expected = weights_after(style)
    with recorded() as run:
        assert weights_after(style) == expected
    report = run.summary
    assert report.device == DEVICE
    assert 0 <= report.steps - BATCHES * EPOCHS <= STEPS_BEFORE_THE_LOOP
    assert report.devices[0].transfers.count >= 2 * BATCHES * EPOCHS
