"""The words for things that the diagnosis knows by an identifier."""

from unstall.settings import LOADER_NAMES

TERMS = {
    **{name: name for name in LOADER_NAMES},
    "collate_fn": "collate_fn",
    "before_settings": "",
    "after_settings": "",
    "cache": "unstall.pipeline.DecodeCache(dataset, folder, key=...)",
    "no_dispatch": "DataLoaderConfiguration(dispatch_batches=False)",
    "pad_to_batch": 'pad in collate_fn, with pad_sequence or a tokenizer\'s padding="longest"',
    "group_by_length": "use a batch_sampler that sorts chunks of the shuffled indices by length",
    "pack": "join them in collate_fn, with position ids and a mask that keep them apart",
    "copy_without_blocking": ".to(device, non_blocking=True)",
    "no_sync": "model.no_sync()",
    "accumulate": "gradient accumulation under no_sync()",
    "do_not_find_unused": "find_unused_parameters=False",
}
FRAMEWORK_TERMS = {
    "transformers": {
        **{name: f"dataloader_{name}" for name in LOADER_NAMES},
        "collate_fn": "data_collator",
        "before_settings": "TrainingArguments(",
        "after_settings": ")",
        "no_dispatch": 'accelerator_config={"dispatch_batches": False}',
        "pad_to_batch": 'tokenize without padding="max_length", and pass data_collator=DataCollatorWithPadding(...)',
        "group_by_length": (
            'TrainingArguments(train_sampling_strategy="group_by_length"), or group_by_length=True before version 5'
        ),
        "pack": "data_collator=DataCollatorWithFlattening(), if the model's attention supports it",
        "copy_without_blocking": 'accelerator_config={"non_blocking": True}',
        "no_sync": "no_sync(), as Trainer does unless accelerator_config sets sync_each_batch",
        "accumulate": "TrainingArguments(gradient_accumulation_steps=...)",
        "do_not_find_unused": "TrainingArguments(ddp_find_unused_parameters=False)",
    },
    "accelerate": {
        "copy_without_blocking": "DataLoaderConfiguration(non_blocking=True)",
        "no_sync": "no_sync(), which `with accelerator.accumulate(model)` does for you",
        "accumulate": "Accelerator(gradient_accumulation_steps=...)",
        "do_not_find_unused": "DistributedDataParallelKwargs(find_unused_parameters=False)",
    },
    "lightning": {
        "no_sync": "no_sync(): Trainer(accumulate_grad_batches=...) does that",
        "accumulate": "Trainer(accumulate_grad_batches=...)",
        "do_not_find_unused": 'strategy="ddp"',
    },
    "fabric": {"no_sync": "fabric.no_backward_sync(model), its no_sync()", "do_not_find_unused": 'strategy="ddp"'},
    "webdataset": {"cache": "WebDataset(cache_dir=...)"},
}

# An identifier that a table lacks is given as it is.
NAMES = {
    "nothing_to_switch": {
        "detect_anomaly": "the job did not turn anomaly detection on",
        "fused": "the job made no Adam, AdamW or SGD that can be fused and is not already",
        "non_blocking": "the job made no blocking copy to a device that is safe to change",
        "autocast": "the job called no float32 model outside autocast",
        "compile": "the job called no model that is not compiled already",
        **dict.fromkeys(("threads", "gc_freeze", "tf32"), "the job ran no model"),
    },
    "place": {
        "disk": "the local disk",
        "network": "the network mount",
        "fuse": "the FUSE mount",
        "socket": "a socket",
        "pipe": "a pipe from another program",
        "process": "another program",
        "mapped": "a memory-mapped file",
        "lock": "a lock or another thread",
        "sleep": "a sleep",
    },
    "storage_limit": {
        "latency": (
            "A read is no faster when fewer workers read, so the store is slow to answer, and more workers help."
        ),
        "bandwidth": (
            "Reads are faster when fewer workers read, so the store is saturated, and more workers do not help."
        ),
        "unknown": "Whether the store can serve more workers at once cannot be told from this run.",
    },
    "wait": {
        "input": "the loader",
        "epoch_boundary": "epoch starts",
        "other": "loop code",
        "gc": "garbage collection",
        "peers": "collectives",
    },
    "fault": {
        "worker_startup": "starts its workers again and again",
        "epoch_tail": "is slow to end each epoch",
        "sampler": "has a slow sampler",
        "handoff": "is slow to hand batches over",
        "collate": "is slow to collate",
        "sample_io": "waits for I/O",
        "sample_cpu": "spends too much CPU on samples",
    },
    "remedy": {
        "epoch_tail": "Do not wait at this line.",
        "sampler": "Work the order out once, before training.",
        "handoff": "Pack each batch into a few small tensors.",
        "collate": "Vectorise it.",
        "sample_io": "Copy the data to a local disk.",
        "sample_cpu": "Make this line cheaper.",
    },
    "doing": {
        "NEXT": "waiting for a batch",
        "ITER": "starting a loader",
        "TEARDOWN": "ending a loader's workers",
        "FORWARD": "in forward",
        "BACKWARD": "in backward",
        "UPDATE": "in the optimizer",
        "SAVING": "saving",
        "SYNC": "waiting for the device",
        "COLLECTIVE": "waiting for other ranks",
        "LOOP_CODE": "in the script's own code",
        "READING": "reading a sample",
        "COLLATING": "collating",
        "STARTING": "starting",
        "EXITING": "exiting",
        "IDLE": "idle",
        "SILENT": "silent",
        "ENDED": "ended",
        "MOVING": "getting on",
    },
    "data": {
        "DEVICE_TIME": "the device's time",
        "SYNCS": "syncs and copies",
        "STACKS": "stack samples",
        "LOADER_CALLS": "calls to loaders",
        "MODEL_CALLS": "calls to the model or the optimizer",
        "COLLECTIVES": "collectives",
        "FETCHES": "the fetches of batches",
        "COLLECTIONS": "garbage collections",
        "COMPILES": "compiles",
    },
}
