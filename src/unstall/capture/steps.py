"""Decides which call into a model begins a new step."""

from __future__ import annotations

from collections.abc import Hashable

# A script that trains on and on without pulling again has stopped using its loader.
MAX_UPDATES_ON_ONE_BATCH = 64
MAX_SITES = 1024


class Source:
    """An iterator that feeds steps."""

    unused = 0  # batches pulled ahead of the steps that will use them
    finished = False


class StepCounter:
    """A step begins when a new batch is at hand or, with no loader, when the loop comes round to the same call.

    A site is a module together with the instruction that calls it.
    """

    def __init__(self) -> None:
        self.count = 0
        self.marked = 0  # by `unstall.step()`
        self.pulls = 0
        self.closure_calls = 0
        self.awaits_backward = False
        self._source: Source | None = None
        self._fresh_batch = False
        self._opener_trains: dict[Hashable, bool] = {}
        self._begin(None, evaluating=False)

    @property
    def so_far(self) -> int:
        return self.marked or self.count or self.pulls

    @property
    def has_work(self) -> bool:
        """Whether there is a batch or a step that a call could belong to."""
        return self._fresh_batch or self.awaits_backward

    def pulled(self, source: Source) -> None:
        source.unused += 1
        self.pulls += 1
        self._source, self._fresh_batch = source, True

    def regrouped(self, source: Source) -> None:
        """A batch that was cut from what was pulled, so that pulls and batches do not go one to one."""
        source.unused += 1
        self._source, self._fresh_batch = source, True

    def backward_ended(self) -> None:
        self._backwards += 1
        self.awaits_backward = False

    def update_ended(self) -> None:
        self._updates += 1
        self.awaits_backward = False

    def needs_opener(self) -> bool:
        """Whether a backward pass that starts now follows no forward pass that was seen."""
        return not self.awaits_backward or (self._fresh_batch and self._evaluating)

    def model_called(self, site: Hashable, evaluating: bool) -> bool:
        """Note a call, and return whether it begins a step."""
        begins = self.count == 0 or self._fresh_batch or self._begins_without_a_pull(site, evaluating)
        if begins:
            self._next_step(site, evaluating)
        if len(self._sites) < MAX_SITES:
            self._sites.add(site)
        self.awaits_backward = True
        return begins

    def loss_called(self, site: Hashable, evaluating: bool) -> bool:
        """A module with no parameters joins the open step, unless a new batch has come and that step is over."""
        if self._fresh_batch and (not self.awaits_backward or self._evaluating or site in self._sites):
            return self.model_called(site, evaluating)
        return False

    def _begins_without_a_pull(self, site: Hashable, evaluating: bool) -> bool:
        if self.closure_calls > 1:
            return False
        trained = self._backwards or self._updates
        if self._evaluating and not evaluating and not trained:
            # From evaluation back to training, as opposed to a frozen teacher followed by its student.
            return self._opener_trains.get(site, False) or self._opener_trains.get(self._opener) is False
        source = self._source
        if site not in self._sites:
            has_batches = self._fed and source is not None and (source.unused > 0 or not source.finished)
            return evaluating and not has_batches and self._updates > 0
        if not self._fed or source is None or source.unused:
            return (bool(trained) and not self.awaits_backward) or (evaluating and self._evaluating and not trained)
        return self._updates > (0 if source.finished else MAX_UPDATES_ON_ONE_BATCH)

    def _next_step(self, site: Hashable, evaluating: bool) -> None:
        if len(self._opener_trains) >= MAX_SITES:
            self._opener_trains.clear()
        self._opener_trains[self._opener] = bool(self._backwards or self._updates)
        self._begin(site, evaluating)
        self.count += 1
        self._fresh_batch = False
        if self._source is not None and self._source.unused:
            self._source.unused -= 1
            self._fed = True

    def _begin(self, site: Hashable, evaluating: bool) -> None:
        self._opener = site
        self._evaluating = evaluating
        self._sites: set[Hashable] = set()
        self._fed = False
        self._backwards: int = 0
        self._updates: int = 0
