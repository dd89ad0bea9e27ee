"""Tells loaders apart, by their dataset's class and the user's lines that created them."""

from __future__ import annotations

import dataclasses
import itertools
import multiprocessing
import sys
import weakref
from types import FrameType
from typing import Any

from unstall.capture.datasets import libraries
from unstall.capture.datasets.facts import Inspector
from unstall.capture.loaders import overrides
from unstall.capture.recorder import Recorder
from unstall.capture.state.stacks import Lines, is_users, lines_of
from unstall.store.writer import Writer
from unstall.timeline.facts import LoaderSettings

_MAX_WRAPPERS = 4
# In these Accelerate, Lightning and Ray Train make a loader anew from the one that is passed to them.
_REBUILDERS = frozenset({"prepare_data_loader", "skip_first_batches", "_reinstantiate_wrapped_cls"})
_FRAMES_TO_A_REBUILDER = 12
_FUNCTIONS_COMPARED = 2


@dataclasses.dataclass
class _Identity:
    number: int
    lines: Lines
    # Loaders made on one line before any is used (a comprehension over splits) are different loaders.
    holder: weakref.ref[Any] | None = None
    used: weakref.ref[Any] | None = None
    was_made_after_use: bool = False
    is_rebuilt: bool = False
    is_dispatched: bool = False
    facts: libraries.Facts = dataclasses.field(default_factory=dict)
    inspector: Inspector = dataclasses.field(default_factory=Inspector)
    noted: tuple[Writer, LoaderSettings] | None = None


class LoaderRegistry:
    """It keeps nothing on the loaders themselves, which the job may copy or pickle."""

    def __init__(self, recorder: Recorder, torch: Any) -> None:
        self._recorder = recorder
        self._torch = torch
        self._by_origin: dict[tuple[str, tuple[str, ...], Lines], list[_Identity]] = {}
        self._by_loader: dict[int, _Identity] = {}
        self._overrides = overrides.Overrides(recorder.options)
        self._facts_of = recorder.guard("libraries").guarded(libraries.facts_of)
        inspection = recorder.guard("inspection")
        self._epoch_begins, self._epoch_goes_on = (
            inspection.guarded(Inspector.epoch_begins),
            inspection.guarded(Inspector.epoch_goes_on),
        )
        self._by_number: dict[int, _Identity] = {}

    def created(self, loader: Any, _result: object = None, error: BaseException | None = None) -> None:
        if error is not None or id(loader) in self._by_loader:
            return
        rebuilder = _rebuilding_frame(sys._getframe())
        passed = rebuilder.f_locals if rebuilder else {}
        source = next((each for each in map(_behind_adapter, passed.values()) if id(each) in self._by_loader), None)
        if source is None:
            identity = self._identify(loader, loader.dataset, lines_of(sys._getframe()))
        else:
            self._bind(loader, identity := self._by_loader[id(source)], source)
        identity.is_dispatched |= passed.get("dispatch_batches") is True

    def prepare(self, loader: Any) -> None:
        """Called before each iter(loader). Frameworks copy and rebuild loaders, so settings are applied this late."""
        if id(loader) not in self._by_loader:
            self._identify(loader, loader.dataset, ())
        identity = self._by_loader[id(loader)]
        if identity.used is None or identity.used() is not loader:
            identity.facts = self._facts_of(libraries.unwrapped(loader.dataset)) or {}
        has_settings = bool(self._overrides.wanted_for(dataset_name(loader.dataset)))
        self._epoch_begins(identity.inspector, loader, has_settings)
        if has_settings:
            self._overrides.apply(loader, self._describe(identity, loader))

    def look_for_changes(self, number: int, iterator: Any, is_over: bool = False) -> None:
        identity = self._by_number[number]
        if self._epoch_goes_on(identity.inspector, iterator, is_over) and identity.noted is not None:
            self._note(identity, dataclasses.replace(identity.noted[1], **identity.inspector.facts))

    def number(self, loader: Any) -> int:
        identity = self._by_loader[id(loader)]
        if identity.used is None or identity.used() is not loader:
            identity.is_rebuilt |= identity.was_made_after_use
        identity.holder, identity.used = None, weakref.ref(loader)
        self._note(identity, self._describe(identity, loader))
        return identity.number

    def number_by_dataset(self, iterator: Any) -> int:
        """For an iterator whose loader was never seen."""
        identity = self._identify(iterator, iterator._dataset, ())
        identity.holder = None
        description = LoaderSettings(
            identity.number,
            dataset_name(iterator._dataset),
            iterable=isinstance(iterator._dataset, self._torch.utils.data.IterableDataset),
            num_workers=iterator._num_workers,
            prefetch_factor=getattr(iterator, "_prefetch_factor", None),
            persistent_workers=bool(iterator._persistent_workers),
        )
        self._note(identity, description)
        return identity.number

    def _identify(self, loader: Any, dataset: Any, lines: Lines) -> _Identity:
        origin = dataset_name(dataset), _library_functions(lines), tuple(line for line in lines if is_users(line[0]))
        known = self._by_origin.setdefault(origin, [])
        identity = next((each for each in known if each.holder is None or each.holder() is None), None)
        if identity is None:
            known.append(identity := _Identity(next(self._recorder.loader_ids), lines))
            self._by_number[identity.number] = identity
        self._bind(loader, identity)
        return identity

    def _bind(self, loader: Any, identity: _Identity, source: Any = None) -> None:
        """A framework's copy of a `source` that was only peeked into is not a loader made anew."""
        identity.was_made_after_use = identity.used is not None and (source is None or identity.used() is not source)
        identity.holder = weakref.ref(loader)
        self._by_loader[id(loader)] = identity
        weakref.finalize(loader, self._by_loader.pop, id(loader), None).atexit = False

    def _note(self, identity: _Identity, description: LoaderSettings) -> None:
        writer = self._recorder.session.writer
        if identity.noted != (writer, description):
            identity.noted = writer, description
            writer.note(description)

    def _describe(self, identity: _Identity, loader: Any) -> LoaderSettings:
        data = self._torch.utils.data
        iterable = isinstance(loader.dataset, data.IterableDataset)
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        stock_batches = loader.batch_sampler is None or type(loader.batch_sampler) is data.BatchSampler
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler) if stock_batches else loader.batch_sampler
        dataset = libraries.unwrapped(loader.dataset)
        return LoaderSettings(
            identity.number,
            dataset_name(dataset),
            stack=self._recorder.session.stacks.number(identity.lines),
            iterable=iterable,
            batch_size=batch_size if type(batch_size) is int else None,
            num_workers=int(loader.num_workers),
            prefetch_factor=loader.prefetch_factor and int(loader.prefetch_factor),
            persistent_workers=bool(loader.persistent_workers),
            in_order=bool(loader.in_order) if hasattr(loader, "in_order") else None,
            pin_memory=bool(loader.pin_memory),
            start_method=_start_method(loader),
            default_collate=loader.collate_fn in (data.default_collate, data.default_convert),
            sampler=None if iterable else type(sampler).__name__,
            dataset_has_set_epoch=hasattr(type(dataset), "set_epoch"),
            is_rebuilt=identity.is_rebuilt,
            overrides=self._overrides.applied_to(loader),
            library=libraries.library_of(dataset),
            library_facts=identity.facts,
            accelerate="dispatch" if identity.is_dispatched else "shard" if dataset is not loader.dataset else None,
            has_worker_init=loader.worker_init_fn is not None,
            is_resumable=overrides.is_resumable(loader),
            **identity.inspector.facts,
        )


def dataset_name(dataset: Any, depth: int = _MAX_WRAPPERS) -> str:
    """The class's name, with that of the dataset it wraps: `Subset(Reviews)`."""
    dataset = libraries.unwrapped(dataset)
    if label := libraries.label_of(dataset):
        return f"{type(dataset).__name__}({label})"
    inner = getattr(dataset, "__dict__", {}).get("dataset")
    is_dataset = hasattr(type(inner), "__getitem__") or hasattr(type(inner), "__iter__")
    if depth and is_dataset and type(inner).__module__ != "builtins":
        return f"{type(dataset).__name__}({dataset_name(inner, depth - 1)})"
    return type(dataset).__name__


def _library_functions(lines: Lines) -> tuple[str, ...]:
    """Trainer makes its training and evaluation loaders under one line of the user's, in different functions."""
    inside = itertools.takewhile(lambda line: not is_users(line[0]), lines)
    return tuple(function for _, _, function in inside if function != "__init__")[:_FUNCTIONS_COMPARED]


def _behind_adapter(value: Any) -> Any:
    return value.base_dataloader if libraries.is_from(value, "accelerate", "DataLoaderAdapter") else value


def _rebuilding_frame(frame: FrameType | None) -> FrameType | None:
    for _ in range(_FRAMES_TO_A_REBUILDER):
        if frame is None or (frame.f_code.co_name in _REBUILDERS and not is_users(frame.f_code.co_filename)):
            return frame
        frame = frame.f_back
    return None


def _start_method(loader: Any) -> str:
    context = loader.multiprocessing_context or multiprocessing
    return str(context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0])
