"""Names a device whose progress we cannot follow, such as MPS or XLA, so that it is never taken for the CPU."""

from __future__ import annotations

from collections import Counter

from unstall.capture.state.session import Session
from unstall.timeline import facts

# A job on a device may call some modules on the CPU, and a job on the CPU may count its FLOPs once on `meta`.
SMALLEST_SHARE = 0.2


class UntimedDevice:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._seen: Counter[str] = Counter()
        self._name = "cpu"

    def saw(self, kind: str, is_timed: bool) -> None:
        """The type of device of a model's parameter, or of a loss."""
        seen = self._seen
        seen["cpu" if is_timed else kind] += 1
        others = (name for name in seen if name != "cpu" and seen[name] >= SMALLEST_SHARE * seen.total())
        if (name := next(others, "cpu")) != self._name:
            self._name, self.session.totals.is_device_timed = name, name == "cpu"
            self.session.writer.note(facts.DeviceInfo(name, is_timed=name == "cpu"))
