"""What a change would give."""

from __future__ import annotations

from dataclasses import dataclass, field

from unstall.analysis.job import Job
from unstall.diagnosis.caveats import untimed_reason
from unstall.diagnosis.whatif import Change, Forecast, forecast, forecast_of_trace
from unstall.results.wording import say, say_each
from unstall.simulation.model import Replay


@dataclass(frozen=True)
class Prediction:
    """Field names are the keys of `whatif --json`. Speed-ups are loop time now over loop time after."""

    change: str
    loop_s: float
    replay_error: float | None  # of the recorded settings, as a share of the loop
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    predicted_loop_s: float | None = None
    loading_share: float | None = None  # of the loop that is lost to loaders now
    predicted_loading_share: float | None = None
    declined: str | None = None
    notes: list[str] = field(default_factory=list)


def predict(job: Job, change: Change) -> Prediction:
    if not job.is_timed:
        return Prediction(_described(change), job.loop_s, None, declined=say(untimed_reason(job)))
    if job.is_traced:
        return _prediction(forecast_of_trace(job.detailed, change), change)
    return predict_with([Replay(rank) for rank in job.detailed], change)


def predict_with(replays: list[Replay], change: Change) -> Prediction:
    return _prediction(forecast(replays, change), change)


def _prediction(found: Forecast, change: Change) -> Prediction:
    if (gain := found.gain) is None:
        declined = say(found.declined) if found.declined else None
        return Prediction(_described(change), found.loop_s, found.replay_error, declined=declined)
    return Prediction(
        _described(change),
        found.loop_s,
        found.replay_error,
        speedup=gain.speedup,
        low=gain.low,
        high=gain.high,
        predicted_loop_s=found.loop_s / gain.speedup,
        loading_share=found.loading_share,
        predicted_loading_share=found.predicted_loading_share,
        notes=say_each(found.notes),
    )


def _described(change: Change) -> str:
    parts = [str(setting) for setting in change.settings]
    parts += [f"{change.cores:g} cores"] if change.cores else []
    parts += [f"a device {change.device_speed:g} times as fast"] * (change.device_speed != 1)
    parts += ["loading free"] * change.free_loading
    return ", ".join(parts) or "no change"
