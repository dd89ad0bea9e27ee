"""Decides which call into a model begins a new step."""

from __future__ import annotations

from types import FrameType

from unstall.timeline.codes import Activity

# A script that trains on and on without taking another batch has stopped using its loader.
MAX_UPDATES_ON_ONE_BATCH = 64
MAX_SITES = 1024
# Where a model call, a backward pass or an update is the loop's own, and not part of something larger.
TOP_LEVEL = frozenset({Activity.OTHER, Activity.COMPILED})

Site = tuple[int, ...] | None  # that of a module begins with the module's id


def site_of(caller: FrameType) -> tuple[int, int]:
    return id(caller.f_code), caller.f_lasti


class Source:
    """An iterator that feeds steps."""

    def __init__(self) -> None:
        self.unused = 0  # batches taken ahead of the steps that will use them
        self.finished = False


class StepCounter:
    """A step begins when a new batch is at hand or, with no loader, when the loop comes round to the same call.

    A site is a module together with the instruction that calls it.
    """

    __slots__ = (
        *("count", "trained", "marked", "batches", "closure_calls", "awaits_backward", "has_fresh_batch", "_source"),
        *("_opener_trains", "_opener", "evaluating", "_sites", "is_fed", "_trained", "_updates"),
        *("_has_updated", "_teacher", "follows_training"),
    )

    def __init__(self) -> None:
        self.count = 0
        self.trained = 0  # the steps before the open one that had a backward pass or an update
        self.marked = 0  # by `unstall.step()`
        self.batches = 0
        self.closure_calls = 0
        self.awaits_backward = False
        self.has_fresh_batch = False
        self._source: Source | None = None
        self._opener_trains: dict[Site, bool] = {}
        self._has_updated = False
        self._teacher: Site = ()  # the latest opener that did not train, in a step that did
        # The rest is about the open step.
        self._opener: Site = None
        self.evaluating = False
        self.follows_training = False  # or is the first
        self._sites: set[Site] = set()  # called since the opener
        self.is_fed = False  # it took a batch from a loader
        self._trained = False
        self._updates = 0

    @property
    def so_far(self) -> int:
        return self.marked or self.count or self.batches

    @property
    def finished(self) -> int:
        return max(0, self.count - 1)

    @property
    def will_train(self) -> bool:
        """Whether the step that has just begun is expected to have a backward pass."""
        return not self.evaluating or self._opener == self._teacher

    def batch_taken(self, source: Source) -> None:
        source.unused += 1
        self.batches += 1
        self._source, self.has_fresh_batch = source, True

    def regrouped(self, source: Source) -> None:
        """A batch that was cut from what a loader gave, so that next() calls and batches do not go one to one."""
        source.unused += 1
        self._source, self.has_fresh_batch = source, True

    def backward_ended(self, outer: int) -> None:
        if outer in TOP_LEVEL:
            self._trained, self.awaits_backward = True, False

    def update_ended(self, _outer: int = Activity.OTHER) -> None:
        self._updates += 1
        self.closure_calls = 0
        self._trained = self._has_updated = True
        self.awaits_backward = False

    def model_called(self, site: Site, evaluating: bool, in_eval_mode: bool = False) -> bool:
        """Note a call, and return whether it begins a step."""
        if not (
            self.has_fresh_batch or self.count == 0 or self._begins_without_a_batch(site, evaluating, in_eval_mode)
        ):
            if len(self._sites) < MAX_SITES:
                self._sites.add(site)
            self.awaits_backward = True
            return False
        if evaluating or not self._trained or site != self._opener:  # it is asked only during evaluation
            if len(self._opener_trains) >= MAX_SITES:
                self._opener_trains.clear()
            self._opener_trains[self._opener] = self._trained
        if self.evaluating and (self._trained or self._opener == self._teacher):
            self._teacher = self._opener if self._trained else ()
        self.follows_training = self._trained or not self.count
        self.count += 1
        self.trained += self._trained
        self._opener, self.evaluating = site, evaluating
        if self._sites:
            self._sites.clear()
        self.awaits_backward = True
        self.has_fresh_batch = self.is_fed = self._trained = False
        self._updates = 0
        if (source := self._source) is not None and source.unused:
            source.unused -= 1
            self.is_fed = True
        return True

    def loss_called(self, site: Site, evaluating: bool) -> bool:
        """A module with no parameters joins the open step, unless a new batch has come and that step is over."""
        if self.has_fresh_batch and (not self.awaits_backward or self.evaluating or self._was_called(site)):
            return self.model_called(site, evaluating)
        return False

    def _was_called(self, site: Site) -> bool:
        return site == self._opener or site in self._sites

    def _begins_without_a_batch(self, site: Site, evaluating: bool, in_eval_mode: bool) -> bool:
        if self.closure_calls > 1:
            return False
        trained = self._trained
        if self.evaluating and not evaluating and not trained:
            # From evaluation back to training, as opposed to a frozen teacher followed by its student.
            return self._opener_trains.get(site, False) or self._opener_trains.get(self._opener) is False
        source = self._source
        # A loop with no optimizer updates by hand, once its backward pass has ended.
        is_over = self._updates > 0 or (trained and not self._has_updated and not self.awaits_backward)
        if in_eval_mode and is_over and not self.evaluating and site and self._opener and site[0] == self._opener[0]:
            return True  # the model that was trained is now evaluated, on data that no loader gives
        if not self._was_called(site):
            has_batches = self.is_fed and source is not None and (source.unused > 0 or not source.finished)
            return evaluating and not has_batches and is_over
        if not self.is_fed or source is None or source.unused:
            comes_round = not self.awaits_backward or (site == self._opener and self._updates > 0)
            return (trained and comes_round) or (evaluating and self.evaluating and not trained)
        return self._updates > (0 if source.finished else MAX_UPDATES_ON_ONE_BATCH)
