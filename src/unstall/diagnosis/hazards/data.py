"""The job trains on other data than its author meant, or mostly on padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import Loader
from unstall.results.findings import Hazard
from unstall.wording import counted, percent

FEWEST_MATCHING_BATCHES = 2
LARGEST_PADDING_SHARE = 0.3
_SPLITTERS: dict[tuple[str | None, str], str] = {
    ("webdataset", "worker"): "Put webdataset.split_by_worker after the list of shards.",
    ("webdataset", "rank"): "Give each rank its own shards: nodesplitter=webdataset.split_by_node",
    ("datasets", "rank"): "Give each rank its own share: split_dataset_by_node(dataset, rank, world_size)",
    ("ray", "rank"): "Pass the dataset to the trainer, and read ray.train.get_dataset_shard() in each rank.",
}


def duplicate_data(job: Job) -> Iterator[Hazard]:
    """Each stream's first batches have a fingerprint: of their indices or, with none, of their contents."""
    holders: dict[tuple[str, bool, int, tuple[int, ...]], set[tuple[int, int]]] = defaultdict(set)
    for rank in job.detailed:
        group = rank.data_parallel_group
        for loader in rank.loaders:
            if loader.settings.accelerate == "dispatch" and rank.number:
                continue  # its workers read ahead, but only rank 0's batches are used
            for worker, prints in _first_fingerprints(loader):
                if len(set(prints)) >= FEWEST_MATCHING_BATCHES:
                    # Every rank may well evaluate on all the data.
                    number = rank.number if rank.trains_on(loader) else job.ranks[0].number
                    holders[loader.name, loader.settings.iterable, group, prints].add((number, worker))
    libraries = {each.name: each.settings.library for rank in job.detailed for each in rank.loaders}
    said = set()
    for (name, is_iterable, _, _), same in holders.items():
        ranks = sorted({number for number, _ in same})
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
    fetched = loader.fetched
    fetched = fetched[(fetched.epoch == 0) & (fetched.fingerprint != 0)]
    streams = {
        worker: fetched.fingerprint[fetched.worker == worker].tolist() for worker in np.unique(fetched.worker).tolist()
    }
    shortest = min((len(prints) for prints in streams.values() if len(prints) >= FEWEST_MATCHING_BATCHES), default=0)
    for worker, prints in streams.items():
        yield worker, tuple(prints[:shortest])


def streaming_mistakes(job: Job) -> Iterator[Hazard]:
    """MosaicML Streaming deals samples out to ranks and workers by itself, in runs of its own batch size."""
    rank = job.detailed[0]
    for loader in rank.loaders:
        settings, ranks = loader.settings, rank.world_size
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


def padding_waste(job: Job) -> Iterator[Hazard]:
    rank = job.detailed[0]
    for loader in rank.loaders:
        fetched = loader.fetched[loader.fetched.positions > 0]
        share = 1 - fetched.tokens.sum() / fetched.positions.sum() if len(fetched) else 0
        if share >= LARGEST_PADDING_SHARE and not loader.is_inner:
            positions, tokens = fetched.positions.mean(), fetched.tokens.mean()
            yield Hazard(
                "padding_waste",
                f"{percent(share)} of the positions in batches of the {loader.name} loader are padding",
                [f"A batch has {positions:,.0f} positions and {tokens:,.0f} real tokens."],
                "Pad to each batch's longest sequence, group samples by length, or pack sequences.",
                loader.name,
            )
