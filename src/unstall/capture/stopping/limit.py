"""Decides at which step a process stops."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import sys
import threading
import time

from unstall.capture.options import Options
from unstall.capture.state import identity
from unstall.capture.state.steps import StepCounter
from unstall.capture.state.track import Track
from unstall.capture.stopping.distant_ranks import DistantRanks
from unstall.capture.stopping.work import PROGRESS_BYTES, Work, bytes_moved, is_saving
from unstall.store import stops
from unstall.store.folders import STOP

# Long enough for every rank to read the agreed step before it gets there.
AGREEMENT_S = 1.5
# A job that has made an optimizer is expected to train, but may only be evaluating. A first evaluation, or an agent's
# first rollout, can take some thousands of steps.
MAX_STEPS_BEFORE_TRAINING = 20_000


class Limit:
    """Ranks must stop at one step, or some would wait for ever in a collective. They agree through a file."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.work = Work()
        self.distant = DistantRanks(options.folder, None)
        self.rank: stops.Rank | None = None  # from the first step on
        self._path = os.path.join(options.folder, STOP)
        self._started = 0.0
        self._agreed: tuple[str, int] | None = None  # a count of StepCounter's, and its last value
        self._progress = self._moved = 0
        self._writing = threading.Lock()

    def reason_to_stop(self, steps: StepCounter, counter: str, expects_training: bool) -> str | None:
        """Asked between steps. `counter` names the count of `steps` by which this loop goes."""
        rank = self.rank or self._begin()
        options, reason = self.options, None
        done = steps.trained if counter == "finished" and steps.trained else getattr(steps, counter)
        if counter == "finished" and expects_training and not steps.trained and done < MAX_STEPS_BEFORE_TRAINING:
            done = 0
        if options.steps and done >= options.steps:
            reason = f"after {done} steps, as --steps asked"
        elif options.seconds and self._is_time_up(steps, options.seconds, rank.has_other_ranks):
            reason = f"after {options.seconds:g} s, as --for asked"
        return None if reason is None or is_saving(sys._getframe()) else reason  # an export calls the model

    def _begin(self) -> stops.Rank:
        place = identity.this_rank()
        has_other_ranks = place is not None and place.world_size > 1
        self.rank = stops.Rank(platform.node(), os.getpid(), self.options.launcher, has_other_ranks)
        self.distant = DistantRanks(self.options.folder, place)
        self.work.loop_begins()
        self.tell()
        self._started = time.monotonic()
        return self.rank

    def _is_time_up(self, steps: StepCounter, seconds: float, has_other_ranks: bool) -> bool:
        if not has_other_ranks:
            return time.monotonic() - self._started >= seconds
        return self._agreed is not None and getattr(steps, self._agreed[0]) >= self._agreed[1]

    def poll(self, track: Track) -> None:
        """Called on the writing thread."""
        if self.rank is None or not self._started:
            return
        steps, moved = track.steps, bytes_moved(track.thread.native_id, reads=True)
        has_moved = moved - self._moved > PROGRESS_BYTES
        if steps.so_far != self._progress or has_moved or is_saving(sys._current_frames().get(track.thread.ident)):
            self._progress, self._moved = steps.so_far, moved
            self.tell()
            if self._agreed or steps.so_far >= (self.options.steps or math.inf):
                self.distant.report_progress()
        if self.options.seconds and self.rank.has_other_ranks and self._agreed is None:
            self._agree(steps, self.options.seconds)

    def _agree(self, steps: StepCounter, seconds: float) -> None:
        proposal = None
        if (elapsed := time.monotonic() - self._started) >= seconds:
            counters = ("marked", "trained", "finished", "batches")
            counter = next((name for name in counters if getattr(steps, name)), "finished")
            done = getattr(steps, counter)
            proposal = f"{counter} {done + int(done / elapsed * AGREEMENT_S) + 1}"
        if word := self.distant.first_word(proposal) or proposal:
            self.announce(word)
        with contextlib.suppress(OSError, ValueError), open(self._path) as file:
            counter, last = file.read().split()
            self._agreed = counter, int(last)

    def announce(self, last_step: str = "") -> bool:
        """Tell the other ranks and the launcher that the end is near. The first word stands."""
        with contextlib.suppress(OSError), open(self._path, "x") as file:
            file.write(last_step)
        return os.path.exists(self._path)

    def tell(self, state: str | None = None) -> bool:
        """Write this rank's state, and say whether that worked."""
        if self.rank is None:
            return False
        with self._writing:
            self.rank.state = state or self.rank.state
            return self.rank.write(self.options.folder)

    def close(self) -> None:
        if self.rank is not None and self.rank.state == stops.RUNNING:
            self.tell(stops.LEFT)
