"""Hazards, and the explanations of a hang."""

TEMPLATES = {
    "duplicate_data.title": "Every {who} of the {name} loader gives the same data",
    "duplicate_data.count": "{count:,} {who}s began with the same batches, in the same order.",
    "duplicate_data.split_by_worker": "Give each worker its own share, by torch.utils.data.get_worker_info().",
    "duplicate_data.split_by_rank": "Give each rank its own share.",
    "duplicate_data.use_sampler": "Give each rank its own share: sampler=DistributedSampler(dataset)",
    "replayed_data.title": "Training goes on with stored batches of the {name} loader",
    "replayed_data.count": "It ran out after {batches:#batch/batches}, and {steps:#more step} took none from it.",
    "replayed_data.effect": (
        "itertools.cycle keeps every batch in memory and replays it, with the same order and the same augmentation."
    ),
    "replayed_data.fix": "Iterate over the loader again for each pass: `while True: yield from loader` in a generator.",
    "batch_size_mismatch.title": "The {name} loader and its dataset have different batch sizes",
    "batch_size_mismatch.sizes": (
        "The dataset gives samples to workers {dataset:,} at a time, and the loader batches {loader:,}."
    ),
    "batch_size_mismatch.effect": "Workers can then end on short batches, and a resumed run repeats or skips samples.",
    "batch_size_mismatch.fix": (
        "StreamingDataset(batch_size={loader}): it is the size on one rank, as the DataLoader's is."
    ),
    "split_twice.title": "Only one sample in {ranks} of the {name} loader is trained on",
    "split_twice.how": "The dataset gives each rank its share, and Accelerate splits that share among the ranks again.",
    "split_twice.fix": "Leave this loader out of prepare(); with Trainer, return it from get_train_dataloader().",
    "memory_growth.title": "The {role}'s memory keeps growing",
    "memory_growth.rate": "The {role} (process {pid}) grows steadily by {a_minute:size} a minute.",
    "memory_growth.others": "So do {others:#other process/other processes}.",
    "memory_growth.runs_out": "At that rate memory runs out in {seconds:duration}.",
    "memory_growth.in_worker": (
        "Keep the dataset's index in arrays, since touching Python objects copies their pages; bound any cache."
    ),
    "memory_growth.in_loop": "Look for a list that keeps batches, or losses without .detach() or .item().",
    "shm_pressure.title": "/dev/shm is close to full, which kills workers with a bus error",
    "shm_pressure.free": (
        "As little as {free:size} of {size:size} was free, and full prefetch queues hold {queued:size}."
    ),
    "shm_pressure.fix": "Enlarge it (docker run --shm-size), or lower num_workers or prefetch_factor.",
    "uneven_ranks.title": "Ranks get different numbers of batches from the {name} loader",
    "uneven_ranks.count": (
        "In epoch {epoch}, {ranks:ranks} ran out after {fewest:#batch/batches}, while another rank got {most:,} or "
        "more."
    ),
    "uneven_ranks.fix": (
        "Give every rank the same number (DistributedSampler, or cut to the shortest), or use model.join()."
    ),
    # Hangs.
    "hang.title": "No step for {seconds:duration}",
    "hang.silent_worker": (
        "A worker of the {worker.loader} loader (process {worker.pid}) has been silent for {worker.for_s:duration}: it "
        "is dead, stopped, or holds the GIL."
    ),
    "hang.look_for_a_kill": "Look for an out-of-memory kill in dmesg; DataLoader(timeout=...) makes this an error.",
    "hang.forked_lock": (
        "A worker of the {worker.loader} loader (process {worker.pid}) waits for a lock that no thread of its own can "
        "release: one that was held when it was forked."
    ),
    "hang.spawn": 'multiprocessing_context="spawn", or create the lock or client in the worker.',
    "hang.uneven": "{evidence} The others wait for it in a collective.",
    "hang.busy_worker": "A worker of the {worker.loader} loader is still {worker.doing.name:doing}.",
    "hang.blocked_worker": (
        "A worker of the {worker.loader} loader is still {worker.doing.name:doing}, blocked on "
        "{worker.blocked_on:place}."
    ),
    "hang.time_out": "Give its reads a timeout, and see its line below.",
    "hang.ended_rank": "The other ranks wait for {ranks:ranks}, which has ended.",
    "hang.silent_rank": "The other ranks wait for {ranks:ranks}, which is dead or stopped.",
    "hang.late_rank": "The other ranks wait for {ranks:ranks}, which is {doing.name:doing}.",
    "hang.see_rank": "See that rank's line and its log.",
    "hang.missing_ranks": "These ranks may be waiting for {ranks:ranks}, of which this folder has nothing.",
    "hang.report_there": "Run `unstall report` on that host too.",
    "hang.all_in_collectives": "Every rank is in a collective.",
    "hang.compare_lines": "If their lines differ, the ranks have taken different branches; if not, check the network.",
    "hang.training_thread": "The training thread is {doing.name:doing}.",
    "hang.see_line": "See its line below.",
}
