"""`unstall.snapshot` and `unstall.reset`: this process's totals so far, for logging beside the loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from unstall.capture import switch
from unstall.timeline.codes import PROBE_NAMES, Activity, Moment

if TYPE_CHECKING:
    from unstall.capture.state.session import Session

_SECOND = 1e9
_PHASES = {
    "forward_s": (Activity.FORWARD, Activity.COMPILED),
    "loss_s": (Activity.LOSS,),
    "backward_s": (Activity.BACKWARD,),
    "optimizer_s": (Activity.UPDATE, Activity.GRADIENTS),
}
_MOMENTS = {
    "before_step": Moment.BEFORE_STEP,
    "after_forward": Moment.AFTER_FORWARD,
    "after_backward": Moment.AFTER_BACKWARD,
}


class SpanTotal(NamedTuple):
    calls: int
    total_s: float
    own_s: float  # outside any span within it


class ProbeTotal(NamedTuple):
    forward_s: float
    forward_backward_s: float


def _nothing() -> Mapping[str, Any]:
    return MappingProxyType({})


@dataclass(frozen=True)
class Snapshot:
    """Totals since recording began, or since `reset()`. Memory is the most seen at each moment; None is unknown."""

    recording: bool = False
    steps: int = 0
    loader_s: float = 0.0  # the training thread's time in loader calls
    copy_s: float | None = 0.0
    bytes_to_device: int | None = 0
    sync_points: int | None = 0
    forward_s: float | None = 0.0
    loss_s: float | None = 0.0
    backward_s: float | None = 0.0
    optimizer_s: float | None = 0.0
    probed_steps: int = 0
    probes: Mapping[str, ProbeTotal] = field(default_factory=_nothing)
    in_use_before_step_bytes: int | None = None
    in_use_after_forward_bytes: int | None = None
    in_use_after_backward_bytes: int | None = None
    reserved_before_step_bytes: int | None = None
    reserved_after_forward_bytes: int | None = None
    reserved_after_backward_bytes: int | None = None
    spans: Mapping[str, SpanTotal] = field(default_factory=_nothing)
    counts: Mapping[str, float] = field(default_factory=_nothing)

    def __getstate__(self) -> dict[str, Any]:
        """Read-only mappings cannot be pickled, and ranks may want to gather their snapshots."""
        return {name: dict(value) if isinstance(value, Mapping) else value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            vars(self)[name] = MappingProxyType(value) if isinstance(value, dict) else value

    def to_dict(self) -> dict[str, float]:
        """Flat, as loggers want it: `spans/decode/total_s`, `counts/rows`. What is unknown is left out."""
        flat = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "recording"}
        flat.update({f"counts/{name}": total for name, total in flat.pop("counts").items()})
        for group in ("probes", "spans"):
            for name, total in flat.pop(group).items():
                flat.update({f"{group}/{name}/{part}": value for part, value in total._asdict().items()})
        return {name: value for name, value in flat.items() if value is not None}


def snapshot() -> Snapshot:
    """This process's totals so far. It never waits for the device, whose times lag by the work still queued."""
    if switch.manual is None:
        return Snapshot()
    recorder = switch.manual.recorder
    if recorder.local.track is not None:
        recorder.local.track.collect_device_events()
    session = recorder.session
    with session.totals.lock:
        totals = _totals(session)
        totals.subtract(session.totals.at_reset)
        most = dict(session.totals.most_memory)
    named = [key for key in totals if isinstance(key, tuple)]
    spans = {
        name: SpanTotal(totals["calls", name], totals["total", name] / _SECOND, totals["own", name] / _SECOND)
        for kind, name in named
        if kind == "calls" and totals["calls", name]
    }
    probes = {
        name: ProbeTotal(totals[f"{name}_forward"] / _SECOND, totals[f"{name}_both"] / _SECOND)
        for name in PROBE_NAMES
        if totals[f"{name}_both"]
    }
    measured: dict[str, Any] = {name: totals[name] / _SECOND for name in (*_PHASES, "loader_s", "copy_s")}
    for name, moment in _MOMENTS.items():
        for kind in ("in_use", "reserved"):
            if moment in most and getattr(most[moment], kind) >= 0:
                measured[f"{kind}_{name}_bytes"] = getattr(most[moment], kind)
    measured.update({name: totals[name] for name in ("steps", "bytes_to_device", "sync_points", "probed_steps")})
    if not session.totals.is_device_timed:
        measured.update(dict.fromkeys((*_PHASES, "copy_s", "bytes_to_device", "sync_points")))
        probes.clear()
    return Snapshot(
        recording=True,
        probes=MappingProxyType(probes),
        spans=MappingProxyType(spans),
        counts=MappingProxyType({name: totals[kind, name] for kind, name in named if kind == "count"}),
        **measured,
    )


def reset() -> None:
    """Start the totals of `snapshot()` from zero. The recording, and torch's own peak counters, are not touched."""
    if switch.manual is not None:
        session = switch.manual.recorder.session
        with session.totals.lock:
            session.totals.at_reset = _totals(session)
            session.totals.most_memory.clear()


def _totals(session: Session) -> Counter[Any]:
    """Times are in nanoseconds."""
    totals: Any = Counter(session.totals.sums)
    totals["copy_s"] = totals.pop("copy_ns", 0)
    if (track := session.main_track()) is not None:
        steps, host = track.steps.so_far, track.journal.spent()
        device = (track.progress[0].spent if track.progress else host)[:]
        totals.update({name: sum(device[activity] for activity in activities) for name, activities in _PHASES.items()})
        totals.update(steps=steps, loader_s=host[Activity.NEXT] + host[Activity.ITER] + host[Activity.TEARDOWN])
        totals["copy_s"] += device[Activity.TRANSFER] if track.progress else 0
    (spans, counts), names = session.counters.totals(), session.names.texts
    for number, sums in spans.items():
        totals.update({(kind, names[number]): part for kind, part in zip(("calls", "total", "own"), sums, strict=True)})
    totals.update({("count", names[number]): total for number, total in counts.items()})
    return totals  # type: ignore[no-any-return]
