"""Looks at a loader's dataset and collate function, and at how they change while the job runs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from time import monotonic_ns
from typing import Any

from unstall.capture.datasets import values
from unstall.capture.datasets.loops import writes_around
from unstall.capture.datasets.reach import Held, Reach, attributes_of, class_names, names_in
from unstall.capture.datasets.sharding import shards_itself
from unstall.capture.datasets.source import Effects, definition_of, effects_of
from unstall.capture.hooking.inspection import without_tensor_overrides
from unstall.capture.state.stacks import is_users, lines_of

_FIRST_EPOCHS, _FIRST_BATCHES = 4, (2, 8)
# After those, a look is left out unless this many times its cost has passed since the last.
_RARITY = 1000
_SHUFFLERS = {"RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler", "LengthGroupedSampler"}
_MOST_WRAPPERS = 4
_EPOCH_SETTER, _SETTER = re.compile(r"epoch"), re.compile(r"epoch|^(set_|update|on_|re(sample|shuffle|fresh))")


class Inspector:
    """`facts` are fields of `facts.LoaderSettings`. It keeps tokens of the job's objects, and never the objects."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {"is_inspected": False}
        self._tokens: dict[tuple[Any, ...], tuple[str, Any]] | None = None
        self._written: set[str] = set()  # by fetching itself
        self._epochs = self._next_look = 0
        self._is_following = False

    def epoch_begins(self, loader: Any, must_look: bool) -> None:
        self._epochs += 1
        self._is_following = must_look or self._epochs <= _FIRST_EPOCHS or monotonic_ns() > self._next_look
        if not self._is_following:
            return
        start, self.facts["is_inspected"] = monotonic_ns(), False
        reach = Reach({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
        with without_tensor_overrides():
            code = _Code(reach, loader)
            self._written, found = code.written, code.facts()
        # What was found once stays found.
        self.facts |= {name: value for name, value in found.items() if type(self.facts.get(name)) is not str}
        self._compare(reach, "changed_in_epochs", start)
        self.facts["is_inspected"] = True

    def epoch_goes_on(self, iterator: Any, is_over: bool) -> bool:
        """Called at each next() call. Returns whether a change was found."""
        if not self._is_following or self.facts["changed_in_steps"]:
            return False
        start = monotonic_ns()
        if not (is_over or start > self._next_look or (self._epochs == 1 and iterator._num_yielded in _FIRST_BATCHES)):
            return False
        self._compare(
            Reach({"dataset": iterator._dataset, "collate_fn": iterator._collate_fn}), "changed_in_steps", start
        )
        return bool(self.facts["changed_in_steps"])

    def _compare(self, reach: Reach, fact: str, start: int) -> None:
        before, self._tokens = self._tokens, {}
        with without_tensor_overrides():
            for held in (*(held for held in reach.values if not held.is_librarys), *reach.functions):
                if self._written.isdisjoint(held.path):
                    self._tokens[held.path] = held.label, values.token_of(held.value)
        for name in _variables_read(reach):
            self._tokens["os.environ", name] = f"os.environ[{name!r}]", hash(os.environ.get(name))
        if before is not None and not self.facts.get(fact):
            changed = (now[0] for path, now in self._tokens.items() if before.get(path, now) != now)
            # What a library's object is given later, such as a transform, has no token before.
            added = (held.label for held in reach.functions if held.is_librarys and held.path not in before)
            self.facts[fact] = next(changed, None) or next(added, None)
        self._next_look = (now := monotonic_ns()) + _RARITY * (now - start)


def _variables_read(reach: Reach) -> Iterator[str]:
    """The strings that may name an environment variable, of which each worker also has its own copy."""
    for code in (held.value.__code__ for held in reach.functions):
        if not {"environ", "getenv"}.isdisjoint(code.co_names) and is_users(code.co_filename):
            yield from (each for each in code.co_consts if type(each) is str and each.isidentifier())


def _effects(held: Held) -> Effects:
    code = held.value.__code__
    is_method = bool(held.owner) and code.co_varnames[:1] in (("self",), ("cls",))
    return effects_of(definition_of(code, code.co_filename), is_method)


def _first(labels: Iterable[str]) -> str | None:
    return next(iter(labels), None)


class _Code:
    """What can be told before a batch is fetched."""

    def __init__(self, reach: Reach, loader: Any) -> None:
        self._reach, self._loader = reach, loader
        self._effects = [(held, _effects(held)) for held in reach.functions]
        self._values = [held for held in reach.values if not held.is_librarys]
        self._shared = {held.name for held in self._values if values.is_shared(held.value)}
        self.written = self._all("writes")
        lines = [(file, line) for file, line, _ in lines_of(sys._getframe()) if is_users(file)]
        self._loops = [writes_around(*line, at == 0) for at, line in enumerate(lines)]

    def facts(self) -> dict[str, Any]:
        loader = self._loader
        is_stream = isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)
        in_epochs, in_steps = self._changed_by_the_job()
        return {
            "shuffles": not is_stream and _shuffles(loader),
            "shards_itself": is_stream and shards_itself(loader.dataset, loader.worker_init_fn),
            "own_generator": _first(self._generators()),
            "own_state": _first(self._state()),
            "uses_device": _first(self._device_uses()),
            "uses_worker_seed": _first(
                held.label for held, effects in self._effects if effects.reads_worker_seed and not _is_once(effects)
            ),
            "changed_in_epochs": in_epochs,
            "changed_in_steps": in_steps,
        }

    def _all(self, kind: str) -> set[str]:
        return {name for _, effects in self._effects for name in getattr(effects, kind)}

    def _generators(self) -> Iterator[str]:
        seeded = self._all("seeds")
        if any(effects.reads_worker_seed for _, effects in self._effects):
            seeded |= self._all("stores").union(*(names_in(held.value.__code__) for held in self._seeders()))
        if (init := self._loader.worker_init_fn) is not None:
            starting = Reach({"worker_init_fn": init, "dataset": self._loader.dataset}, entries=())
            if any(_effects(held).reads_worker_seed for held in starting.functions):
                seeded |= starting.names
        yield from (
            held.label for held in self._values if values.is_own_generator(held.value) and held.name not in seeded
        )
        for held, effects in self._effects:
            yield from (held._replace(name=name).label for name in sorted(effects.lazy_generators - seeded))

    def _seeders(self) -> Iterator[Held]:
        return (held for held, effects in self._effects if effects.reads_worker_seed and _is_once(effects))

    def _state(self) -> Iterator[str]:
        """What lasts from one sample to the next, or is written for someone else. Caches and handles are neither."""
        reads = self._all("reads")
        harmless = self._shared.union(*(each.resets for held, each in self._effects if held.name == "__iter__"))
        caches = self._all("item_stores") & reads | self._all("resets") & reads
        read_by_the_job = set().union(*(each.reads for each in self._loops))
        # A call such as np.append() or torch.add() changes nothing.
        modules = {held.name for held in self._values if type(held.value) is type(sys)}
        for held, effects in self._effects:
            if is_users(held.value.__code__.co_filename):
                for_others = (effects.writes - reads) | (effects.writes & read_by_the_job)
                names = effects.advances | ((effects.mutates - caches) | for_others) - modules
                yield from (held._replace(name=name).label for name in sorted(names - harmless))
        opened = self._all("stores")
        yield from (held.label for held in self._values if values.has_position(held.value) and held.name not in opened)

    def _device_uses(self) -> Iterator[str]:
        for held in self._values:
            is_named = type(held.value) is str and "dev" in held.name.lower() and values.DEVICE.fullmatch(held.value)
            if is_named or values.is_on_device(held.value):
                yield held.label
        for held, effects in self._effects:
            code = held.value.__code__
            names_one = any(type(each) is str and values.DEVICE.fullmatch(each) for each in code.co_consts)
            if is_users(code.co_filename) and (effects.device_call or names_one):
                yield f"{held.label}()"

    def _changed_by_the_job(self) -> tuple[str | None, str | None]:
        data = [held for held in self._values if held.name not in self._shared and len(held.path) > 1]
        labels = {f".{held.name}" if held.owner else held.name: held.label for held in data}
        read, setters = {held.name for held in data}, {}
        in_epochs = set().union(*(each.in_epochs for each in self._loops))
        in_steps = set().union(*(each.in_steps for each in self._loops))
        methods = list(self._reach.other_methods())
        # A framework's loop cannot be read, so there any method that is named like a setter may be called.
        unseen = _SETTER if not in_epochs else _EPOCH_SETTER
        in_epochs |= {f"{held.name}()" for held in methods if unseen.search(held.name)}
        for held in (held for held in methods if f"{held.name}()" in in_epochs):
            called = [each for each in methods if each.name in names_in(held.value.__code__)]
            if any(_effects(each).writes & read for each in (held, *called)):
                setters[f"{held.name}()"] = f"{held.label}()"
        labels |= setters
        trained = (held.label for held in data if values.is_tensor(held.value) and held.value.requires_grad)
        return (
            _first(labels[name] for name in sorted(in_epochs & labels.keys())),
            _first(labels[name] for name in sorted(in_steps & labels.keys())) or _first(trained),
        )


def _is_once(effects: Effects) -> bool:
    """Whether what it does with the worker's seed is kept in the dataset, as in seeding at the first sample."""
    return bool(effects.stores - effects.resets)


def _shuffles(loader: Any) -> bool:
    sampler = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    for _ in range(_MOST_WRAPPERS):
        attributes = attributes_of(sampler)
        if not _SHUFFLERS.isdisjoint(class_names(type(sampler))) or attributes.get("shuffle") is True:
            return True
        sampler = attributes.get("sampler", attributes.get("batch_sampler"))
    return False
