"""What is wrong with a run although waiting does not show it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loaders import Loader
from unstall.analysis.machine import host_use, process_roles
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.finding import Hazard
from unstall.store.columns import Array
from unstall.store.tables import PROCESSES
from unstall.wording import counted, duration, percent, size

FEWEST_MATCHING_BATCHES = 2
SMALLEST_GROWTH_BYTES = 50e6
FEWEST_MEMORY_SAMPLES = 6
SMALLEST_FREE_SHM_SHARE = 0.1
LARGEST_PADDING_SHARE = 0.3
_SPLITTERS: dict[tuple[str | None, str], str] = {
    ("webdataset", "worker"): "Put webdataset.split_by_worker after the list of shards.",
    ("webdataset", "rank"): "Give each rank its own shards: nodesplitter=webdataset.split_by_node",
    ("datasets", "rank"): "Give each rank its own share: split_dataset_by_node(dataset, rank, world_size)",
    ("ray", "rank"): "Pass the dataset to the trainer, and read ray.train.get_dataset_shard() in each rank.",
}


def find_hazards(job: Job) -> list[Hazard]:
    finders = duplicate_data, streaming_mistakes, memory_growth, shm_pressure, padding_waste
    return [hazard for find in finders for hazard in find(job)]


def duplicate_data(job: Job) -> Iterator[Hazard]:
    """Each stream's first batches have a fingerprint: of their indices or, with none, of their contents."""
    holders: dict[tuple[str, bool, tuple[int, ...]], set[tuple[int, int]]] = defaultdict(set)
    for trainer in job.ranks_in_detail:
        for loader in trainer.loaders:
            if loader.settings.accelerate == "dispatch" and trainer.rank:
                continue  # its workers read ahead, but only rank 0's batches are used
            for worker, prints in _first_fingerprints(loader):
                if len(set(prints)) >= FEWEST_MATCHING_BATCHES:
                    # Every rank may well evaluate on all the data.
                    rank = trainer.rank if trainer.trains_on(loader) else job.trainers[0].rank
                    holders[loader.name, loader.settings.iterable, prints].add((rank, worker))
    libraries = {each.name: each.settings.library for trainer in job.ranks_in_detail for each in trainer.loaders}
    said = set()
    for (name, is_iterable, _), same in holders.items():
        ranks = sorted({rank for rank, _ in same})
        for who, count in (("rank", len(ranks)), ("worker", len({worker for _, worker in same}) * is_iterable)):
            if count > 1 and (name, who) not in said:
                said.add((name, who))
                fix = _SPLITTERS.get((libraries[name], who)) or (
                    "Give each worker its own share, by torch.utils.data.get_worker_info()."
                    if who == "worker"
                    else "Give each rank its own share"
                    + ("." if is_iterable else ": sampler=DistributedSampler(dataset)")
                )
                evidence = [f"{counted(count, who)} began with the same batches, in the same order."]
                yield Hazard(
                    "duplicate_data",
                    f"Every {who} of the {name} loader gives the same data",
                    evidence,
                    fix,
                    name,
                    ranks,
                )


def _first_fingerprints(loader: Loader) -> Iterator[tuple[int, tuple[int, ...]]]:
    made = loader.made
    made = made[(made.epoch == 0) & (made.fingerprint != 0)]
    streams = {worker: made.fingerprint[made.worker == worker].tolist() for worker in np.unique(made.worker).tolist()}
    shortest = min((len(prints) for prints in streams.values() if len(prints) >= FEWEST_MATCHING_BATCHES), default=0)
    for worker, prints in streams.items():
        yield worker, tuple(prints[:shortest])


def streaming_mistakes(job: Job) -> Iterator[Hazard]:
    """MosaicML Streaming deals samples out to ranks and workers by itself, in runs of its own batch size."""
    trainer = job.ranks_in_detail[0]
    for loader in trainer.loaders:
        settings, ranks = loader.settings, trainer.world_size
        if settings.library != "streaming":
            continue
        own, loaders = settings.library_facts.get("batch_size"), settings.batch_size
        if own and loaders and own != loaders:
            yield Hazard(
                "batch_size_mismatch",
                f"The {loader.name} loader and its dataset have different batch sizes",
                [
                    f"The dataset deals samples to workers {own:,} at a time, and the loader batches {loaders:,}.",
                    "Workers can then end on short batches, and a resumed run repeats or skips samples.",
                ],
                f"StreamingDataset(batch_size={loaders}): it is the size on one rank, as the DataLoader's is.",
                loader.name,
            )
        if settings.accelerate and ranks > 1:
            yield Hazard(
                "split_twice",
                f"Only one sample in {ranks} of the {loader.name} loader is trained on",
                ["The dataset gives each rank its share, and Accelerate splits that share among the ranks again."],
                "Leave this loader out of prepare(); with Trainer, return it from get_train_dataloader().",
                loader.name,
            )


def memory_growth(job: Job) -> Iterator[Hazard]:
    for trainer in _one_a_host(job):
        monitor = job.monitor_of(trainer)
        if monitor is None:
            continue
        rows, roles = monitor.rows(PROCESSES), process_roles(job, monitor)
        # Caches and allocators fill at first.
        rows = rows[(rows.time >= trainer.start + trainer.loop_s / 5) & (rows.time <= trainer.end)].sorted_by("pid")
        pids, firsts = np.unique(rows.pid, return_index=True)
        slopes = {}
        for pid, (first, last) in zip(pids.tolist(), itertools.pairwise([*firsts, len(rows)]), strict=True):
            own = rows[first:last]
            # Pages that a forked worker copies on write show only in its private memory.
            slopes[pid] = max(_steady_slope(own.time, own.private), _steady_slope(own.time, own.anonymous))
        growing = sorted((pid for pid in slopes if slopes[pid] > 0), key=lambda pid: -slopes[pid])
        if not growing:
            continue
        role, free = roles.get(growing[0], "process"), host_use(job, trainer).memory_free_bytes
        evidence = [f"The {role} (process {growing[0]}) grows steadily by {size(slopes[growing[0]] * 60)} a minute."]
        evidence += [f"So do {counted(len(growing) - 1, 'other process', 'other processes')}."] * (len(growing) > 1)
        if free is not None:
            evidence.append(f"At that rate memory runs out in {duration(free / sum(slopes.values()))}.")
        fix = (
            "Keep the dataset's index in arrays, since touching Python objects copies their pages; bound any cache."
            if role == "worker"
            else "Look for a list that keeps batches, or losses without .detach() or .item()."
        )
        yield Hazard("memory_growth", f"The {role}'s memory keeps growing", evidence, fix, ranks=[trainer.rank])


def _steady_slope(times: Array, nbytes: Array) -> float:
    """Bytes a second, or 0 unless the least in each quarter of the time rises, past all that the first one saw."""
    times, nbytes = times[nbytes >= 0], nbytes[nbytes >= 0]
    if len(times) < FEWEST_MEMORY_SAMPLES:
        return 0.0
    quarters = np.array_split(np.arange(len(times)), 4)
    lowest = [rows[nbytes[rows].argmin()] for rows in quarters]
    rises = np.diff(nbytes[lowest])
    is_steady = (
        nbytes[lowest[-1]] - nbytes[quarters[0]].max() >= SMALLEST_GROWTH_BYTES and rises.min() >= rises.sum() / 8
    )
    return float(rises.sum() / (times[lowest[-1]] - times[lowest[0]])) if is_steady else 0.0


def shm_pressure(job: Job) -> Iterator[Hazard]:
    for trainer in _one_a_host(job):
        host = host_use(job, trainer)
        with_workers = [loader for loader in trainer.loaders if len(loader.workers) and len(loader.made)]
        if not with_workers or not host.shm_size_bytes or host.shm_free_bytes is None:
            continue
        ranks = sum(each.log.process.host == host.host for each in job.trainers)
        queued = ranks * sum(_bytes_in_flight(loader) for loader in with_workers)
        if host.shm_free_bytes < SMALLEST_FREE_SHM_SHARE * host.shm_size_bytes or queued > 0.8 * host.shm_size_bytes:
            yield Hazard(
                "shm_pressure",
                "/dev/shm is close to full, which kills workers with a bus error",
                [
                    f"As little as {size(host.shm_free_bytes)} of {size(host.shm_size_bytes)} was free, "
                    f"and full prefetch queues hold {size(queued)}."
                ],
                "Enlarge it (docker run --shm-size), or lower num_workers or prefetch_factor.",
                max(with_workers, key=_bytes_in_flight).name,
                [trainer.rank],
            )


def _bytes_in_flight(loader: Loader) -> float:
    batches = loader.settings.num_workers * (loader.settings.prefetch_factor or 0) + 1
    return float(batches * (loader.made.nbytes * (loader.made.tensors > 0)).mean())


def padding_waste(job: Job) -> Iterator[Hazard]:
    trainer = job.ranks_in_detail[0]
    for loader in trainer.loaders:
        made = loader.made[loader.made.positions > 0]
        share = 1 - made.tokens.sum() / made.positions.sum() if len(made) else 0
        if share >= LARGEST_PADDING_SHARE and not loader.is_inner:
            yield Hazard(
                "padding_waste",
                f"{percent(share)} of the positions in batches of the {loader.name} loader are padding",
                [f"A batch has {made.positions.mean():,.0f} positions and {made.tokens.mean():,.0f} real tokens."],
                "Pad to each batch's longest sequence, group samples by length, or pack sequences.",
                loader.name,
            )


def _one_a_host(job: Job) -> list[Trainer]:
    return list({trainer.log.process.host: trainer for trainer in reversed(job.ranks_in_detail)}.values())
