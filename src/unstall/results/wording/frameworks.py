"""Advice that is particular to a framework or a data library."""

TEMPLATES = {
    "transformers.keep_loader": "TrainingArguments(dataloader_persistent_workers=True), which also keeps the loader.",
    "transformers.index_batches": "Give the dataset a __getitems__(indices) that reads a whole batch at once.",
    "transformers.save_less": "Save 10 times less often: Trainer takes that from TrainingArguments(save_steps=...).",
    "transformers.nan_filter": "TrainingArguments(logging_nan_inf_filter=False), which reads the loss at every step.",
    "transformers.logs_nan": "The logged loss then shows a NaN as it is.",
    "transformers.log_less": "Log less often: TrainingArguments(logging_steps=...).",
    "lightning.log_tensors": "Give self.log() a tensor that is on the device, and not a Python number.",
    "lightning.log_less": (
        "Log less often (log_every_n_steps), and keep metrics out of the progress bar (prog_bar=False)."
    ),
    "lightning.keep_loader": "Trainer(reload_dataloaders_every_n_epochs=0), and persistent_workers=True in the loader.",
    "lightning.save_less": "Save 10 times less often (ModelCheckpoint's every_n_train_steps), or AsyncCheckpointIO.",
    "callback.inside": "That line hands over to the framework. Inside it: {parts:, }.",
    "callback.share": "{function}() in {file} {share:percent}",
    "callback.rest": "the rest {share:percent}",
    "callback.fix": (
        "Start with {function}(): if it logs, draws progress or monitors, raise its interval or turn it off. If no one "
        "part stands out, a larger batch spreads the framework's cost for each step."
    ),
    "accelerate.all_read": "Accelerate has each rank read all the samples, and keep one in {ranks}.",
    "accelerate.split_by_hand": "Or split the data by rank yourself, and leave this loader out of prepare().",
    "accelerate.one_reads": (
        "Rank 0 alone loads for all {ranks} ranks, as Accelerate has it do for an iterable dataset."
    ),
    "accelerate.no_dispatch": "Or let each rank load its own shards: {no_dispatch}",
    "library.shards": "The dataset has {shards:#shard}, and each goes to one worker.",
    "datasets.more_shards": (
        "Write the data as a multiple of {readers} files, or use to_iterable_dataset(num_shards={readers})."
    ),
    "datasets.smaller_buffer": "Lower shuffle(buffer_size=...), or make one epoch of several passes with repeat().",
    "datasets.split_by_rank": "Give each rank its own share: split_dataset_by_node(dataset, rank, world_size)",
    "webdataset.more_shards": "Write a multiple of {readers} shards of like size.",
    "webdataset.smaller_buffer": "Lower shuffle(initial=...), so that samples come while the buffer fills.",
    "webdataset.split_by_worker": "Put webdataset.split_by_worker after the list of shards.",
    "webdataset.split_by_rank": "Give each rank its own shards: nodesplitter=webdataset.split_by_node",
    "ray.title": "The {name} loader gives batches more slowly than the model takes them",
    "ray.wait": "Each next() waits {seconds:duration} for Ray's own tasks, which are not recorded.",
    "ray.more_tasks": (
        "Give the slowest operator in ds.stats() more tasks or CPUs, or materialize() what is not random; if the waits "
        "come in bursts, prefetch_batches={ahead}."
    ),
    "ray.materialize": (
        "Call materialize() after the steps that are not random, so that they do not run again at every epoch."
    ),
    "ray.smaller_buffer": "Lower local_shuffle_buffer_size.",
    "ray.object_store": "The data is then kept in Ray's object store, or spilled to disk.",
    "ray.split_by_rank": "Pass the dataset to Ray's trainer, and read ray.train.get_dataset_shard() in each rank.",
    "streaming.upgrade": (
        "It waits for its look-ahead thread: upgrade mosaicml-streaming, whose 0.13 ends that with the epoch."
    ),
    "streaming.one_dataset": (
        "Also, one StreamingDataset(streams=[...]) in place of the {loaders} loaders has one start to wait for."
    ),
    "streaming.longer_epochs": "Set an epoch_size of several passes over the data.",
    "streaming.fewer_epochs": "What is done once an epoch is then done less often.",
    "streaming.evicted_by_epoch": (
        "Its shards take {nbytes:size} and cache_limit is {limit:size}, so each epoch begins by downloading shards "
        "that were evicted. predownload does not reach into the next epoch."
    ),
    "streaming.cache_all": (
        "Raise cache_limit above {nbytes:size}, or leave it out; with no room for that, set an epoch_size of several "
        "passes over the data."
    ),
    "streaming.keep_workers": "Keep the workers as well: {persistent_workers}=True",
    "streaming.fills_local": "The `local` folder then holds up to {nbytes:size} on each host.",
    "streaming.use_remote": "Give the path under {mount} as `remote`, and a folder on a local disk as `local`.",
    "streaming.copies": "Each host then keeps a copy of its shards.",
    "streaming.evicted_unread": "Shards are evicted before they are read, and fetched again.",
    "streaming.larger_cache": (
        "Raise cache_limit from {limit:size} (all shards take {nbytes:size}), or lower predownload."
    ),
    "streaming.waits_for_shards": "It waits for shards to arrive, and each worker downloads {ahead:#sample} ahead.",
    "streaming.predownload": "StreamingDataset(predownload={ahead}) starts each download sooner.",
    "streaming.cache_too": "Raise cache_limit with it: above {nbytes:size}, only the first epoch downloads.",
}
