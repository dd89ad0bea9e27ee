"""The causes that lie in a loader, and what changing its settings does."""

TEMPLATES = {
    "loader.only": "{name} loader",
    "loader.training": "{name} training loader",
    "loader.evaluation": "{name} evaluation loader",
    "loader.at_line": "{name} loader made at line {line}",
    "fix.settings": "{before_settings}{settings:, }{after_settings}",
    "fix.either": "{first}; or: {second}",
    "fix.also": "{first:sentence} {second}",
    "fix.all": "{parts: }",
    "fix.edit_first": "{why} {obstacle.edit}. Then record again.",
    "unsafe.setting": "Changing {obstacle.setting} is not safe as it is: {obstacle.reason}.",
    "unsafe.across_epochs": "Fetching across epochs is not safe as it is: {obstacle.reason}.",
    # Side effects of settings.
    "effect.other_draws": "The samples and their order stay, but random augmentation draws other numbers.",
    "effect.other_order": "The samples of an iterable dataset come in another order.",
    "effect.seeded_once": "The samples stay, but later shuffles and random augmentation draw other numbers.",
    "effect.uninspected": "This run does not show whether the dataset allows that: `unstall run --set` checks it.",
    "effect.out_of_order": "Batches come in the order in which they finish, so two runs no longer match.",
    "effect.memory": "Memory grows by {parts:, and by }.",
    "effect.queued_batches": "up to {nbytes:size} of batches in /dev/shm",
    "effect.workers_copies": "what each worker copies",
    # Epoch boundaries.
    "iterator_per_step.title": "A new iterator of the {loader} is made for almost every batch",
    "iterator_per_step.count": "{iterators:#iterator} gave {batches:#batch/batches}; each {each}.",
    "iterator_per_step.workers": "starts and ends its workers",
    "iterator_per_step.sampler": "starts the sampler again",
    "iterator_per_step.fix": (
        "batches = iter(loader) once, before the loop; next(batches) in it, and iter() again when it runs out."
    ),
    "iterator_per_step.moves_on": "Each step now gets the dataset's first batch; afterwards it gets the next one.",
    "iterator_per_step.no_repeats": "Samples no longer repeat within an epoch.",
    "epoch_tail.title": "Each epoch of the {loader} is slow to end",
    "epoch_tail.iterator": "After its last sample, the dataset's iterator takes {seconds:duration} to end.",
    "epoch_tail.workers": "Workers take {seconds:duration} longer to exit than a process needs.",
    "epoch_tail.do_not_wait": "Do not wait here: tell helper threads to stop, and leave cleaning up to the background.",
    "epoch_tail.stop_threads": "Make the workers' threads daemons or stop them sooner.",
    "epoch_tail.stop_or_persist": (
        "Make the workers' threads daemons or stop them sooner; {persistent_workers}=True also avoids the exit."
    ),
    "worker_startup.title": "Workers of the {loader} start again at every epoch",
    "worker_startup.restarts": "New workers were started {restarts:#time} after the first; each takes {parts:, }.",
    "worker_startup.launch": "{seconds:duration} to launch ({method})",
    "worker_startup.boot": "{seconds:duration} to get ready",
    "worker_startup.first_sample": "{seconds:duration} more for its first sample",
    "worker_startup.exit": "{seconds:duration} to exit",
    "worker_startup.may_recur": (
        "No worker outlived an epoch, so this may be done for each epoch: persistence may not help."
    ),
    "worker_startup.keep_too": "{settings}, and keep what this line makes between epochs.",
    "worker_startup.rebuilt": "The DataLoader itself is made anew each time, so persistent_workers alone cannot help.",
    "worker_startup.build_once": "Make the DataLoader once, before the epochs, with {persistent_workers}=True.",
    "epoch_refill.title": "The {loader} fills from empty at every epoch",
    "epoch_refill.slow_first": (
        "The first batch of an epoch takes {extra:duration} longer than the others, which take {typical:duration}: "
        "something fills or opens before anything is given."
    ),
    "epoch_refill.may_be_startup": (
        "No worker outlived an epoch, so this may be start-up; but persistence may not help."
    ),
    "epoch_refill.yield_early": "Yield while a shuffle buffer fills, or keep what is opened between epochs.",
    "epoch_refill.yield_or_wrap": (
        "Yield while a shuffle buffer fills, or keep what is opened between epochs; or wrap it: "
        "unstall.pipeline.Prefetch(loader, across_epochs=True)"
    ),
    "epoch_refill.less_mixed": "Early batches are then less well mixed.",
    "epoch_refill.none_ready": (
        "Each epoch of {batches:figure} batches begins with none ready, and one takes {typical:duration}."
    ),
    "epoch_refill.long_sampler": "Use a sampler that runs over several epochs.",
    "epoch_refill.wrap_or_sampler": (
        "unstall.pipeline.Prefetch(loader, across_epochs=True), or a sampler that runs over several epochs."
    ),
    "epoch_refill.other_shuffles": (
        "The next epoch's order is drawn before this one ends, so a seeded run gets other shuffles."
    ),
    # Dispatch.
    "sampler.title": "The sampler of the {loader} is slow",
    "sampler.cost": "{name} takes {seconds:duration} a batch.",
    "sampler.unnamed": "It",
    "sampler.serial": "Samplers run in the training process, so more workers do not help.",
    "sampler.fix": "Work the order out once, before training, and only shuffle it for each epoch.",
    "idle_workers.title": "Some workers of the {loader} have little or nothing to read",
    "idle_workers.counts": "Batches fetched by each of its {workers} workers: {counts:, }.",
    "idle_workers.no_more": "More workers would have nothing to read either.",
    "idle_workers.fix": "Split the data into shards of like size, a multiple of {workers} for each rank.",
    "idle_workers.other_order": "Batches then come from several shards in turn, so their order changes.",
    "slow_outliers.title": "Rare slow batches of the {loader} hold back the rest",
    "slow_outliers.count": (
        "{slow:#batch/batches} of {batches:,} took {seconds:duration} where a typical one takes {typical:duration}, "
        "and the batches behind them had to wait."
    ),
    "slow_outliers.samples": "Slowest samples, by index: {samples:, }.",
    "slow_outliers.sample": "{index} ({ms:ms})",
    "slow_outliers.file": "{index} ({file}, {ms:ms})",
    "slow_outliers.repair": "Repair those samples.",
    "handoff.title": "Batches of the {loader} are slow to cross from workers to the training process",
    "handoff.cost": (
        "A batch is {tensors:#tensor} and {nbytes:size}. It takes {send:duration} to send and {receive:duration} to "
        "receive, and {fetch:duration} to fetch."
    ),
    "handoff.serial": "The training process receives batches one at a time, so more workers do not help.",
    "handoff.pack": "Pack each batch into a few tensors in {collate_fn} (stack, pad or cat, with offsets).",
    "handoff.shrink": "Send fewer bytes: uint8 or a crop, converted on the device; tensors, not arrays or lists.",
    "handoff.use_tensors": (
        "Return a few tensors from {collate_fn}, and not Python objects, which are pickled one by one."
    ),
    "handoff.fewer": "Use larger batches, or receive them on a thread: unstall.pipeline.Prefetch(loader)",
    # Cores.
    "cpu_contention.title": "The {loader} waits for a core",
    "cpu_contention.queued": "While fetching batches it was runnable but not running {share:percent} of the time.",
    "cpu_contention.affinity": "Its affinity confines it to {pinned:g} of the job's {given} cores.",
    "cpu_contention.unpin": (
        "Remove the os.sched_setaffinity call or the library setting (OMP_PROC_BIND, KMP_AFFINITY) that pins it."
    ),
    "cpu_contention.quota": (
        "The control group's quota of {allowed:figure} cores throttled the job for {seconds:duration}."
    ),
    "cpu_contention.raise_quota": "Raise the container's CPU limit.",
    "cpu_contention.neighbours": "Other processes used {used:figure} of the job's {given:#core}.",
    "cpu_contention.stop_neighbours": "Stop those processes, or move them to other cores.",
    "cpu_contention.pools": "Each worker runs a pool of threads, and together they are more than the {given:#core}.",
    "cpu_contention.one_thread": (
        "One thread a worker: OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1, cv2.setNumThreads(0)."
    ),
    "cpu_contention.allocation": "The job was started on {given} of the machine's {machine} cores.",
    "cpu_contention.allocate": "Give it {cores} (taskset, --cpus-per-task, or the launcher's binding).",
    "cpu_contention.model_title": "The model's threads wait for cores",
    "cpu_contention.threads": (
        "torch computes on {threads} threads with {cores:g} cores, and the training thread was runnable but not "
        "running {share:percent} of the time."
    ),
    "cpu_contention.undisturbed": "The fastest steps, which had the cores to themselves, took {seconds:duration}.",
    "cpu_contention.processes": "{processes} training processes share those cores.",
    "cpu_contention.workers": "Its loaders' workers keep {cores:figure} of them busy.",
    "cpu_contention.fewer_threads": (
        "torch.set_num_threads({threads}) in each training process, or OMP_NUM_THREADS={threads}."
    ),
    # Fetching.
    "row_overhead.title": "The {loader} indexes and stacks its rows one at a time",
    "row_overhead.cost": (
        "A row takes only {row:duration}, with no I/O, but a batch's {rows:,.0f} take {batch:duration}."
    ),
    "row_overhead.yield_batches": "Yield whole batches from the dataset, with batch_size=None.",
    "row_overhead.index_batches": (
        "Index whole batches: batch_size=None, sampler=BatchSampler(sampler, {size}, drop_last=False)"
    ),
    "row_overhead.takes_lists": "The dataset must accept a list of indices.",
    "no_workers.title": "The {loader} fetches its batches in the training process",
    "no_workers.cost": "A batch takes {seconds:duration} ({on_cpu:percent} on CPU).",
    "no_workers.use_workers": "Fetch batches while the model works, in a DataLoader with workers.",
    "no_workers.thread_or_workers": (
        "Fetch batches while the model works: unstall.pipeline.Prefetch(batches), or a DataLoader with workers."
    ),
    "collate.title": "Collating batches of the {loader} is slow",
    "collate.cost": "Collation is {part}.",
    "collate.fix": (
        "Vectorise it: torch.stack, pad_sequence or one preallocated tensor, with no Python loop over elements."
    ),
    "sample_io.title": "Samples of the {loader} wait for I/O",
    "sample_io.cost": "Reading samples is blocked, not computing, for {part}.",
    "sample_io.fix": "Copy the data to a local disk, or keep it after the first epoch: {cache}",
    "sample_cpu.title": "Samples of the {loader} cost too much CPU",
    "sample_cpu.cost": "Sample code is on CPU for {part}; this line is {share:percent} of that.",
    "sample_cpu.whole_cost": "Sample code is on CPU for {part}.",
    "sample_cpu.fix": (
        "Make {what} cheaper (a smaller input, or on the device), or cache it if it is not random: {cache}"
    ),
    "fetch.part": "{seconds:duration} of the {whole:duration} that a batch takes",
    "fetch.this_line": "this line",
    "fetch.parts": "That time goes to {parts:, }.",
    "fetch.part_share": "{name} {percent}%",
    "fetch.rest": "and the rest {percent}%",
    "fetch.decoder": "image decoding ({package})",
    "fetch.in_library": "{name} ({package})",
    "fetch.own_line": "{place}",
    "fetch.programs": "The programs that it runs compute for {seconds:duration} a batch.",
    "fetch.tag": "What is tagged {name!r} takes {ms:ms} each, {share:percent} of that time.",
    "workers.unsafe": "{why} To allow more workers: {obstacle.edit}.",
    "workers.no_cores": "More workers would not help on {cores:#core}.",
    "workers.best": "The most that workers can give here is {speedup:.2f}x, with {workers}.",
    "storage.blocked_on": "It is blocked on {places: and }.",
    "storage.place": "{place.kind:place} ({place.share:percent})",
    "storage.mount": "{place.kind:place} {place.mount} ({place.share:percent})",
    "storage.rates": "It {rates:, }.",
    "storage.reads": "reads {storage.read_bytes_per_s:size}/s from files",
    "storage.amplification": "{storage.read_per_byte_delivered:figure} bytes for each byte delivered",
    "storage.opens": "opens {storage.opens_per_sample:figure} files a sample",
    "storage.uncached": "From the disk and not the page cache: {epochs:, }.",
    "storage.epoch": "{share:percent} in epoch {number}",
    "storage.limit": "{limit:storage_limit}",
    # Padding.
    "padding_waste.title": "{share:percent} of the positions in batches of the {name} loader are padding",
    "padding_waste.count": "A batch has {positions:,.0f} positions and {tokens:,.0f} real tokens.",
    "padding_waste.width": "Every batch is padded to {width:,.0f}, and its longest sequence has about {longest:,.0f}.",
    "padding_waste.pad_to_batch": "Pad each batch only to its longest sequence: {pad_to_batch}.",
    "padding_waste.group": "Put samples of like length in one batch: {group_by_length}.",
    "padding_waste.pack": "Pack several sequences into each row: {pack}.",
    "padding_waste.regroups": "Other samples then meet in a batch.",
    "padding_waste.recompiles": "torch.compile may compile again for new widths, so round them up to a few.",
    # A thread that fetches ahead.
    "behind_a_thread.title": "The {name} loader, behind a prefetching thread, {cause:fault}",
    "behind_a_thread.cost": "A batch takes {seconds:duration} to fetch, and the thread's queue runs dry.",
    "behind_a_thread.fix": "{cause:remedy}",
    "behind_a_thread.workers": "Or add workers.",
    "behind_a_thread.workers_on_cores": "Or add workers, if cores are free.",
}
