"""Runs in the job: writes a fingerprint of every sample that is delivered, and of each step's input and loss."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.loaders.registry import dataset_name
from unstall.capture.recorder import Recorder
from unstall.capture.state.identity import this_rank
from unstall.experiments.harness.batches import named_leaves
from unstall.experiments.harness.fingerprint import summed_up
from unstall.experiments.trials.fingerprints import SUFFIX

_MOST_ROWS = 256


class _Fetched(NamedTuple):
    """Carries the fingerprints with their batch from a worker, so that only what is delivered counts."""

    batch: Any
    facts: str | None


def install(recorder: Recorder, guard: Guard, _torch: Any) -> None:
    hooks, fetchers = _Hooks(recorder, guard), torch.utils.data._utils.fetch
    guard.wrap(fetchers._MapDatasetFetcher, "fetch", lambda original: hooks.fetching(original, by_index=True))
    guard.wrap(fetchers._IterableDatasetFetcher, "fetch", lambda original: hooks.fetching(original, by_index=False))
    guard.wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", hooks.delivering)
    guard.hook(torch.autograd, "_engine_run_backward", hooks.note_loss)
    recorder.wrap_modules(lambda call: guard.around(call, hooks.note_input, lambda *_: None))


class _Hooks:
    def __init__(self, recorder: Recorder, guard: Guard) -> None:
        self._recorder, self._guard = recorder, guard
        self._step = -1
        self._states = _generator_states()

    def fetching(self, original: Function, by_index: bool) -> Function:
        def hooked(fetcher: Any, possibly_batched_index: Any) -> _Fetched:
            indices, collate, samples = possibly_batched_index, fetcher.collate_fn, []

            def collating(data: Any) -> Any:
                samples.append(self._guard.guarded(_sum_up_each)(data, fetcher.auto_collation))
                return collate(data)

            states, fetcher.collate_fn = _generator_states(), collating
            try:
                batch = original(fetcher, indices)
            finally:
                fetcher.collate_fn = collate
            describe = self._guard.guarded(_describe)
            return _Fetched(batch, describe(samples, indices if by_index else None, fetcher.auto_collation, states))

        return hooked

    def delivering(self, original: Function) -> Function:
        note = self._guard.guarded(self._note_delivery)

        def hooked(iterator: Any) -> Any:
            try:
                fetched = original(iterator)
            except StopIteration:
                note(iterator, None)
                raise
            if not isinstance(fetched, _Fetched):
                return fetched
            note(iterator, fetched.facts)
            return fetched.batch

        return hooked

    def _note_delivery(self, iterator: Any, facts: str | None) -> None:
        if torch.utils.data.get_worker_info() is None:
            epoch, dataset = self._recorder.loader_hooks.epochs[id(iterator)], iterator._dataset
            sampler = getattr(iterator._index_sampler, "sampler", dataset)
            about = {"loader": epoch.loader, "name": dataset_name(dataset), "epoch": epoch.id}
            about |= {"lengths": [_length(dataset), _length(sampler)], "in_order": getattr(iterator, "_in_order", True)}
            self._write(about | json.loads(facts or "{}"))

    def note_input(self, args: Arguments, kwargs: Keywords) -> None:
        """Of a step's first call that builds a graph."""
        track = self._recorder.local.track
        if track is None or track.is_worker or track.steps.count == self._step or not torch.is_grad_enabled():
            return
        if next(args[0].parameters(), None) is None:
            return
        self._step = track.steps.count
        leaves = (leaf for _, leaf in named_leaves([args[1:], kwargs]))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor) and each.dim() and not each.is_nested]
        # Other floats may be the model's own state, as in a recurrent network.
        given = tensors[:1] + [each for each in tensors[1:] if not each.is_floating_point()]
        rows = zip(*(each.detach().cpu()[:_MOST_ROWS] for each in given if len(each) == len(given[0])), strict=True)
        drawn, self._states = _draws_since(self._states), _generator_states()
        draws = drawn and [*drawn, *self._states]  # more than the choice of a batch may have come between
        self._write({"input": [summed_up(row) for row in rows], "draws": draws})

    def note_loss(self, args: Arguments, _kwargs: Keywords) -> None:
        loss = next(iter(args[0]), None) if args else None
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and torch._C._current_graph_task_id() == -1:
            self._write({"loss": float(loss.detach())})

    def _write(self, record: dict[str, Any]) -> None:
        place = this_rank()
        process = place.rank if place else 0, os.getpid()
        with open(os.path.join(self._recorder.options.folder, f"{os.getpid()}{SUFFIX}"), "a") as file:
            file.write(json.dumps({"process": process, **record}) + "\n")


def _sum_up_each(data: Any, is_batched: bool) -> list[tuple[int, float, float]]:
    return [summed_up(sample) for sample in (data if is_batched and isinstance(data, list | tuple) else [data])]


def _describe(collated: list[Any], indices: Any, is_batched: bool, states: Sequence[int]) -> str:
    samples = collated[0]
    keys = [] if indices is None else list(indices) if is_batched else [indices]
    numbers = [_as_number(key) for key in keys] if len(keys) == len(samples) else None
    return json.dumps({"samples": samples, "indices": numbers, "draws": _draws_since(states)})


def _as_number(index: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return int(index)
    return summed_up(index)[0]


def _length(sized: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def _generator_states() -> list[int]:
    def states() -> Iterator[bytes]:
        yield torch.get_rng_state().numpy().tobytes()
        yield pickle.dumps(random.getstate())
        yield pickle.dumps(np.random.get_state())

    return list(map(zlib.crc32, states()))


def _draws_since(states: Sequence[int]) -> list[int]:
    """The states in which the generators that have been drawn from began."""
    return [then for then, now in zip(states, _generator_states(), strict=True) if then != now]
