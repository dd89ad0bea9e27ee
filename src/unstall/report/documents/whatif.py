"""A prediction."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.report.document import Document, Headline, Paragraph, Tone
from unstall.results.prediction import Prediction
from unstall.wording import duration, percent, speedup

LOADER_KEEPS_UP_SHARE = 0.1


def prediction_document(prediction: Prediction) -> Document:
    if prediction.speedup is None or prediction.low is None or prediction.high is None:
        headline = Headline(f"With {prediction.change}: no prediction")
        return Document(headline, prediction.change, summary=[Paragraph(prediction.declined or "")])
    verdict = "faster" if prediction.low > 1 else "slower" if prediction.high < 1 else "no clear change"
    figures = speedup(prediction.speedup, prediction.low, prediction.high)
    headline = Headline(f"With {prediction.change}: {figures}, {verdict}", figures, is_alarming=verdict == "slower")
    return Document(headline, prediction.change, summary=list(_explanation(prediction)))


def _explanation(prediction: Prediction) -> Iterator[Paragraph]:
    yield Paragraph(f"The loop: {duration(prediction.loop_s)} now, {duration(prediction.predicted_loop_s)} after.")
    now, after = prediction.loading_share, prediction.predicted_loading_share
    if now or after:
        keeps_up = "keeps up" if (after or 0) < LOADER_KEEPS_UP_SHARE else "does not keep up"
        yield Paragraph(f"Waiting for data: {percent(now)} now, {percent(after)} after. Loading then {keeps_up}.")
    if (error := prediction.replay_error) is not None:
        yield Paragraph(f"Replaying the recorded settings is {abs(error):.1%} off the run itself.", Tone.DIM)
    if prediction.notes:
        yield Paragraph(" ".join(prediction.notes), Tone.DIM, "Note")
