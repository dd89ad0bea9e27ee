"""Makes a DataLoader's batches with Ray Data, on this machine or across a cluster."""

from __future__ import annotations

import contextlib
import io
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker

from unstall.errors import UnstallError
from unstall.pipeline import ray_start
from unstall.pipeline.arguments import positive_count

# In Ray's workers: datasets by object id, so that each is unpickled once in a process and not once in a task.
_recipes: dict[str, _Recipe] = {}
_RECIPES_KEPT = 4
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class RayLoader:
    """Yields the batches of `loader`, in its sampler's order, with the dataset and `collate_fn` running on Ray.

    It uses the Ray that this process has joined, else the cluster that RAY_ADDRESS names, else it starts a local one.
    At most `workers` tasks run at once, by default as many as Ray has CPUs, and each makes `batches_per_task` batches.
    """

    def __init__(self, loader: DataLoader[Any], *, workers: int | None = None, batches_per_task: int = 4) -> None:
        if not isinstance(loader, DataLoader):
            raise UnstallError(f"RayLoader needs a DataLoader, not {type(loader).__name__}.")
        if isinstance(loader.dataset, IterableDataset):
            raise UnstallError(
                f"RayLoader shares out samples by index, and {type(loader.dataset).__name__} is an iterable dataset."
            )
        self.loader = loader
        self._workers = None if workers is None else positive_count("workers", workers)
        self._batches_per_task = positive_count("batches_per_task", batches_per_task)
        self._ray = ray_start.import_ray()
        self._sent = self._pickle_recipe()
        ray_start.connect()
        self._recipe = self._ray.put(self._sent)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if (recipe := self._pickle_recipe()) != self._sent:  # The job may change its dataset between epochs.
            self._sent, self._recipe = recipe, self._ray.put(recipe)
        sampler = self.loader.sampler if self.loader.batch_sampler is None else self.loader.batch_sampler
        seed = int(torch.randint(1 << 31, (), generator=self.loader.generator, device="cpu"))
        plan = list(sampler)
        return self._run(plan, seed) if plan else iter(())

    def _pickle_recipe(self) -> bytes:
        generators: dict[int, Any] = {}

        class Pickler(self._ray.cloudpickle.CloudPickler):  # type: ignore[name-defined, misc]
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, _GENERATORS):
                    generators[id(value)] = value
                return super().reducer_override(value)

        pickler = Pickler(content := io.BytesIO())
        try:
            pickler.dump(_Recipe(self.loader))
            pickler.dump(list(generators.values()))  # By the same pickler, so that they load as the same objects.
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise UnstallError(f"The dataset and collate_fn must be picklable to reach Ray: {error}") from error
        return content.getvalue()

    def _run(self, plan: list[Any], seed: int) -> Iterator[Any]:
        data = self._ray.data
        size = self._batches_per_task
        shares = [{"share": pickle.dumps((seed + at, plan[at : at + size]))} for at in range(0, len(plan), size)]
        with _own_context(data):
            pipeline = data.from_items(shares, override_num_blocks=len(shares)).map_batches(
                _task(self._recipe),
                batch_size=None,
                batch_format="pyarrow",
                compute=data.TaskPoolStrategy(self._workers) if self._workers else None,
            )
        for block in pipeline.iter_batches(batch_size=None, batch_format="pyarrow"):
            for cell in block["batch"]:
                batch = pickle.loads(cell.as_buffer())
                if isinstance(batch, ExceptionWrapper):
                    batch.reraise()
                yield batch


@contextlib.contextmanager
def _own_context(data: Any) -> Iterator[None]:
    """A pipeline keeps a copy of the settings that it was made under. The user's own pipelines keep theirs."""
    users = data.DataContext.get_current()
    ours = users.copy()
    ours.execution_options.preserve_order = True
    ours.enable_progress_bars = False
    ours.print_on_execution_start = False
    data.DataContext._set_current(ours)
    try:
        yield
    finally:
        data.DataContext._set_current(users)


class _Recipe:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._worker_init_fn = loader.worker_init_fn if loader.num_workers else None
        self.generators: list[Any] = []
        """The dataset's own. Each Ray worker has a copy, and would repeat the others' draws."""

    def start(self, seed: int) -> None:
        """Augmentation then depends on the job's seed alone, not on which worker happened to get the task."""
        if self._worker_init_fn is not None:
            worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=self._dataset)
            self._worker_init_fn(0)
            self._worker_init_fn = None
        random.seed(seed)
        np.random.seed(seed % (1 << 32))
        torch.default_generator.manual_seed(seed)
        for number, generator in enumerate(self.generators):
            _reseed(generator, int(np.random.SeedSequence([seed, number]).generate_state(1)[0]))

    def make_batch(self, indices: Any) -> Any:
        """An error travels in the batch's place, as from a DataLoader's worker. Ray would change its type."""
        try:
            return self._fetch(indices)
        except Exception:  # noqa: BLE001
            return ExceptionWrapper(where="in a Ray worker")

    def _fetch(self, indices: Any) -> Any:
        if not self._batched:
            return self._collate(self._dataset[indices])
        read_many = getattr(self._dataset, "__getitems__", None)
        return self._collate(read_many(indices) if read_many else [self._dataset[index] for index in indices])


def _task(recipe_ref: Any) -> Callable[[Any], Any]:
    def make_batches(block: Any) -> Any:
        import pyarrow  # type: ignore[import-untyped, unused-ignore]
        from ray import cloudpickle

        recipe, batches = _load_recipe(recipe_ref), []
        for seed, share in map(pickle.loads, block["share"].to_pylist()):
            recipe.start(seed)
            batches += [cloudpickle.dumps(recipe.make_batch(indices)) for indices in share]
        return pyarrow.table({"batch": pyarrow.array(batches, pyarrow.large_binary())})

    return make_batches


def _load_recipe(reference: Any) -> _Recipe:
    if reference.hex() not in _recipes:
        ray_start.restore_home()
        if len(_recipes) >= _RECIPES_KEPT:
            del _recipes[next(iter(_recipes))]
        unpickler = pickle.Unpickler(io.BytesIO(ray_start.import_ray().get(reference)))
        recipe = _recipes[reference.hex()] = unpickler.load()
        recipe.generators = unpickler.load()
    return _recipes[reference.hex()]


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False))
    else:
        generator.seed(seed)
