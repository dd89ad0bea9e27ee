"""Decides which call into a model begins a new step."""

from __future__ import annotations

from collections.abc import Hashable
from types import FrameType

# A script that trains on and on without pulling again has stopped using its loader.
MAX_UPDATES_ON_ONE_BATCH = 64
MAX_SITES = 1024


def site_of(caller: FrameType) -> tuple[int, int]:
    return id(caller.f_code), caller.f_lasti


class Source:
    """An iterator that feeds steps."""

    unused = 0  # batches pulled ahead of the steps that will use them
    finished = False


class StepCounter:
    """A step begins when a new batch is at hand or, with no loader, when the loop comes round to the same call.

    A site is a module together with the instruction that calls it.
    """

    __slots__ = (
        *("count", "trained", "marked", "pulls", "closure_calls", "awaits_backward", "has_fresh_batch", "_source"),
        *("_opener_trains", "_opener", "_evaluating", "_sites", "_fed", "_trained", "_updates"),
    )

    def __init__(self) -> None:
        self.count = 0
        self.trained = 0  # the steps before the open one that had a backward pass or an update
        self.marked = 0  # by `unstall.step()`
        self.pulls = 0
        self.closure_calls = 0
        self.awaits_backward = False
        self.has_fresh_batch = False
        self._source: Source | None = None
        self._opener_trains: dict[Hashable, bool] = {}
        # The rest is about the open step.
        self._opener: Hashable = None
        self._evaluating = False
        self._sites: set[Hashable] = set()
        self._fed = False
        self._trained = False
        self._updates = 0

    @property
    def so_far(self) -> int:
        return self.marked or self.count or self.pulls

    @property
    def finished(self) -> int:
        return max(0, self.count - 1)

    @property
    def is_fed(self) -> bool:
        """Whether the open step took a batch from a loader."""
        return self._fed

    def pulled(self, source: Source) -> None:
        source.unused += 1
        self.pulls += 1
        self._source, self.has_fresh_batch = source, True

    def regrouped(self, source: Source) -> None:
        """A batch that was cut from what was pulled, so that pulls and batches do not go one to one."""
        source.unused += 1
        self._source, self.has_fresh_batch = source, True

    def backward_ended(self) -> None:
        self._trained, self.awaits_backward = True, False

    def update_ended(self) -> None:
        self._updates += 1
        self._trained, self.awaits_backward = True, False

    def needs_opener(self) -> bool:
        """Whether a backward pass that starts now follows no forward pass that was seen."""
        return not self.awaits_backward or (self.has_fresh_batch and self._evaluating)

    def model_called(self, site: Hashable, evaluating: bool) -> bool:
        """Note a call, and return whether it begins a step."""
        if self.has_fresh_batch or self.count == 0 or self._begins_without_a_pull(site, evaluating):
            self.begin(site, evaluating)
            return True
        if len(self._sites) < MAX_SITES:
            self._sites.add(site)
        self.awaits_backward = True
        return False

    def begin(self, site: Hashable, evaluating: bool) -> None:
        if len(self._opener_trains) >= MAX_SITES:
            self._opener_trains.clear()
        self._opener_trains[self._opener] = self._trained
        self.count += 1
        self.trained += self._trained
        self._opener, self._evaluating, self._sites = site, evaluating, {site}
        self.awaits_backward = True
        self.has_fresh_batch = self._fed = self._trained = False
        self._updates = 0
        if (source := self._source) is not None and source.unused:
            source.unused -= 1
            self._fed = True

    def loss_called(self, site: Hashable, evaluating: bool) -> bool:
        """A module with no parameters joins the open step, unless a new batch has come and that step is over."""
        if self.has_fresh_batch and (not self.awaits_backward or self._evaluating or site in self._sites):
            return self.model_called(site, evaluating)
        return False

    def _begins_without_a_pull(self, site: Hashable, evaluating: bool) -> bool:
        if self.closure_calls > 1:
            return False
        trained = self._trained
        if self._evaluating and not evaluating and not trained:
            # From evaluation back to training, as opposed to a frozen teacher followed by its student.
            return self._opener_trains.get(site, False) or self._opener_trains.get(self._opener) is False
        source = self._source
        if site not in self._sites:
            has_batches = self._fed and source is not None and (source.unused > 0 or not source.finished)
            return evaluating and not has_batches and self._updates > 0
        if not self._fed or source is None or source.unused:
            return (trained and not self.awaits_backward) or (evaluating and self._evaluating and not trained)
        return self._updates > (0 if source.finished else MAX_UPDATES_ON_ONE_BATCH)
