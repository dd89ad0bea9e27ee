"""A prediction as text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.report.console import indented, plain
from unstall.results.prediction import Prediction
from unstall.wording import duration, percent, speedup

LOADER_KEEPS_UP_SHARE = 0.1


def prediction_text(prediction: Prediction) -> Iterator[RenderableType]:
    if prediction.speedup is None or prediction.low is None or prediction.high is None:
        yield plain(f"With {prediction.change}: no prediction", "bold")
        yield indented(prediction.declined or "")
        return
    verdict = "faster" if prediction.low > 1 else "slower" if prediction.high < 1 else "no clear change"
    figures = speedup(prediction.speedup, prediction.low, prediction.high)
    yield plain(f"With {prediction.change}: {figures}, {verdict}", "bold")
    yield indented(f"The loop: {duration(prediction.loop_s)} now, {duration(prediction.predicted_loop_s)} after.")
    if prediction.loading_share or prediction.predicted_loading_share:
        keeps_up = (
            "keeps up" if (prediction.predicted_loading_share or 0) < LOADER_KEEPS_UP_SHARE else "does not keep up"
        )
        yield indented(
            f"Waiting for data: {percent(prediction.loading_share)} now, "
            f"{percent(prediction.predicted_loading_share)} after. Loading then {keeps_up}."
        )
    yield indented(
        f"Replaying the recorded settings is {abs(prediction.replay_error or 0):.1%} off the run itself.", style="dim"
    )
    if prediction.notes:
        yield indented(f"Mind: {' '.join(prediction.notes)}", style="dim")
