"""Asks now and again whether the devices have work, since events cannot show the gaps inside a phase."""

from __future__ import annotations

from time import monotonic_ns

from unstall.capture.accelerators.graphs import Graphs
from unstall.capture.accelerators.hidden_syncs import POLL_S, SyncWatch
from unstall.capture.hooking.guard import Guard
from unstall.capture.sampling.periodic import PeriodicThread, uneven
from unstall.capture.state.session import Session
from unstall.capture.state.track import Track
from unstall.store.tables import QUEUE_SAMPLES
from unstall.timeline.codes import Activity

# A share is known to three points from a few hundred samples, so they begin often and grow rarer with the job's age.
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.004, 0.1
SAMPLES_BEFORE_SLOWING = 250
_FEWEST_EVENTS_READ = 32
# In these the training thread mostly waits, and has no need of the GIL.
_WAITING = frozenset({Activity.BACKWARD, Activity.SYNC})


class QueueSampler:
    def __init__(self, guard: Guard, session: Session, track: Track, graphs: Graphs) -> None:
        self.thread = PeriodicThread(self._pause, guard.guarded(self._look))
        self._track, self._graphs, self._guard = track, graphs, guard
        self._syncs = SyncWatch(track, session.stacks)
        self._started = self._due = monotonic_ns()
        self._uneven = uneven()
        self._prepared: int | None = None  # the thread is made anew after a fork

    def _pause(self) -> float:
        if not self._guard.on:
            return LONGEST_PAUSE_S
        now = monotonic_ns()
        until_due = max(0, self._due - now) / 1e9
        return min(until_due, max(POLL_S, self._syncs.waited_s(now) / 8)) if self._syncs.is_watching else until_due

    def _look(self, _late_ns: int) -> None:
        is_due = (now := monotonic_ns()) >= self._due
        with self._graphs.lock:
            if self._graphs.captures:
                self._syncs.give_up()
            elif self._prepared != self.thread.native_id:
                self._prepared, device = self.thread.native_id, self._track.progress[0].device
                device.backend.prepare_thread(device.index)
            elif is_due:
                self._sample()
            else:
                self._syncs.poll()
        if is_due:
            mean = min(LONGEST_PAUSE_S, max(SHORTEST_PAUSE_S, (now - self._started) / 1e9 / SAMPLES_BEFORE_SLOWING))
            self._due = now + round(mean * next(self._uneven) * 1e9)

    def _sample(self) -> None:
        """The query comes first: the device runs dry while this thread keeps the GIL from the job."""
        track, busy = self._track, 0
        for progress in track.progress:
            busy |= progress.device.is_busy() << progress.device.number
        track.stream.add(QUEUE_SAMPLES, monotonic_ns(), busy)
        if self._syncs.is_watching:
            self._syncs.poll()
        elif busy:
            self._syncs.begin(track.progress[(busy & -busy).bit_length() - 1].device)
        if track.activity in _WAITING or self._syncs.is_confirmed:
            for progress in track.progress:
                if len(progress.pending) >= _FEWEST_EVENTS_READ:
                    progress.collect_unchecked()
