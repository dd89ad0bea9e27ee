"""The causes that lie in the loop, the device or the ranks."""

TEMPLATES = {
    "gil_contention.title": "Another thread of the training process holds the GIL",
    "gil_contention.share": "The training thread was waiting for the GIL {share:percent} of the time.",
    "gil_contention.fix": (
        "Move that thread's work to a process (a DataLoader worker, or multiprocessing), or do it less often."
    ),
    "gc.forced_title": "The loop forces garbage collections",
    "gc.forced_count": "{collections:#forced collection} in {steps:#step}; the longest took {longest:duration}.",
    "gc.forced_fix": "Remove the call, or make it rarer; gc.freeze() after set-up makes each one cheap.",
    "gc.automatic_title": "The garbage collector pauses the loop",
    "gc.automatic_count": "{collections:#automatic collection} in {steps:#step}; the longest took {longest:duration}.",
    "gc.automatic_fix": "Call gc.freeze() after set-up; or gc.disable(), with gc.collect() every few hundred steps.",
    "gc.cycles_stay": "Reference cycles, and any tensors in them, stay in memory until the next collection.",
    "recompile.title": "torch.compile compiles again and again",
    "recompile.count": "{recompiles:#recompile} after the first compile.",
    "recompile.guard": "Failed guard in {function}(): {guard}",
    "recompile.fix": (
        "Keep what the guard checks the same: pad to a few shapes or use torch.compile(dynamic=True), and pass "
        "changing numbers as tensors."
    ),
    "checkpoint.title": "Saving checkpoints blocks the loop",
    "checkpoint.count": "{saves:#save} in {steps:#step}, {seconds:duration} each.",
    "checkpoint.fix": "Save 10 times less often, or in the background with torch.distributed.checkpoint.async_save.",
    "checkpoint.risk": "A crash then loses more work; a background save holds a copy of the state in memory.",
    "loop_code.title": "Code in the loop runs while the model waits",
    "loop_code.cost": "{seconds:duration} a step is spent outside the loader and the model.",
    "loop_code.blocked": "This line holds {share:percent} of that, mostly blocked, not computing.",
    "loop_code.on_cpu": "This line holds {share:percent} of that, mostly on CPU.",
    "loop_code.grows": (
        "It grows, from {first:duration} a step in the first quarter of the run to {last:duration} in the last: look "
        "for a list or a history that is walked whole each time."
    ),
    "loop_code.fix": "Make it cheaper or, if training does not need its result, do it every so many steps.",
    "loop_code.blocked_fix": (
        "Hand it to a background thread (unstall.pipeline.Prefetch, if it loads). If it only reports on training, do "
        "it every so many steps."
    ),
    "loop_code.on_cpu_fix": (
        "Make it cheaper. If it prepares batches, move it to a DataLoader's workers; if it only reports on training, "
        "do it every so many steps."
    ),
    "loop_code.reading_fix": "Read the next batch during the step, with unstall.pipeline.Prefetch or a DataLoader.",
    "loop_code.preparing_fix": "Move it to a DataLoader's workers, or do it for the whole batch in one operation.",
    "loop_code.environment_fix": (
        "Step more environments in each call: with a batched simulator such as EnvPool or, if one step takes "
        "milliseconds, in other processes with gymnasium.vector.AsyncVectorEnv."
    ),
    "loop_code.metric_fix": "Only update the metric at each step, and compute it every so many steps or once an epoch.",
    "loop_code.logging_fix": "Log every so many steps.",
    "loop_code.update_fix": "Update all parameters in one call, such as torch._foreach_add_, or use an optimizer.",
    # The model.
    "step_code.title": "The model's forward pass stops for code that is not tensor work",
    "step_code.cost": "{seconds:duration} a step is spent inside forward, but in no operator of torch's.",
    "step_code.blocked_fix": (
        "Fetch what it waits for ahead of the step, in the dataset or a background thread, and pass it in with the "
        "batch; or cache it."
    ),
    "step_code.on_cpu_fix": (
        "If it needs only the batch, move it to the dataset or collate_fn, where workers run it; else write it with "
        "torch's operators, or cache its result."
    ),
    "shape_warmup.title": "A step is slow whenever its batch has a new shape",
    "shape_warmup.cost": (
        "{shapes:#new shape} took about {seconds:duration} more each than the {usual:duration} of a later step with "
        "the same shape, and nothing compiled."
    ),
    "shape_warmup.goes_on": "The last quarter of the run still met {shapes:#new shape}.",
    "shape_warmup.has_ended": "The last quarter of the run met no new shape, so a longer run would lose little more.",
    "shape_warmup.fix": (
        "Pad or crop batches to a few fixed shapes; on a GPU, also set torch.backends.cudnn.benchmark = False."
    ),
    "shape_warmup.pads": "Padding adds work, and the model must mask it.",
    "debug_mode.anomaly_title": "Autograd's anomaly detection is on",
    "debug_mode.tracebacks": (
        "It takes a traceback at every operator, which costs {seconds:duration} a step. Its checks for NaN in the "
        "backward pass cost more on top."
    ),
    "debug_mode.anomaly_fix": (
        "Turn it off: remove set_detect_anomaly(True) or detect_anomaly(), or Lightning's detect_anomaly=True."
    ),
    "debug_mode.no_checks": "A NaN in the backward pass then raises no error.",
    "debug_mode.blocking_title": "CUDA_LAUNCH_BLOCKING=1 makes the host wait for every kernel",
    "debug_mode.no_queue": (
        "No work is ever queued, so the device idles between all kernels, and through all of the loop's own code."
    ),
    "debug_mode.blocking_fix": "Unset CUDA_LAUNCH_BLOCKING.",
    # The device.
    "host_sync.title": "The device runs dry after the host waits for it",
    "host_sync.count": (
        "{syncs:#sync}, {a_step:figure} a step. The host spends {seconds:duration} in them, but only the idle time "
        "that follows can be won back."
    ),
    "host_sync.other_lines": "Other lines sync in most steps too, and would take this one's place: {places:, }.",
    "host_sync.fix": "Keep the value on the device (total += loss.detach()), and read it only every so many steps.",
    "host_sync.hidden": (
        "The host spends about {seconds:duration} in operators that wait for the device, as a mask, unique() or "
        "torch.tensor(..., device=...) does."
    ),
    "host_sync.fixed_shapes": (
        "Keep the result's shape independent of the values: torch.where(mask, x, 0) or x * mask in place of x[mask], "
        "and scatter_add_ in place of unique() or bincount(). Or work the indices out in the loader."
    ),
    "host_sync.make_once": (
        "Make the tensor once, outside the loop; or use torch.full or torch.zeros, which copy nothing from the host."
    ),
    "host_sync.branch": "Choose on the device with torch.where, or check only every so many steps.",
    "host_sync.unneeded": "Remove the call, or make it only in the steps that you time.",
    "host_sync.scaler": (
        "Give the optimizer fused=True, so that GradScaler leaves its check for infinities on the device; or use "
        "bfloat16, which needs no scaler."
    ),
    "fused.rounds": "The last bits of an update may differ.",
    "host_sync.lags": "What is logged or checked then lags by those steps.",
    "transfer.title": "The device waits for copies from the host",
    "transfer.count": (
        "{copies:#copy/copies}, {a_step:size} a step: {pinned:percent} from pinned memory, {non_blocking:percent} "
        "non-blocking."
    ),
    "transfer.pin_in_loader": "{pin_memory}=True",
    "transfer.pin_by_hand": "Copy from pinned memory (tensor.pin_memory())",
    "transfer.do_not_block": "{copy_without_blocking}",
    "transfer.change": (
        "{changes:, and }; to hide the rest, copy the next batch on a second stream, or send fewer and smaller tensors "
        "(uint8, converted on the device)."
    ),
    "transfer.overlap": (
        "Copy the next batch on a second stream, or send fewer and smaller tensors (uint8, converted on the device)."
    ),
    "transfer.no_swap": "Pinned memory cannot be swapped out.",
    "device.then_waits": "With its queue emptied, the device waits for {waits:, }, which queued work would hide.",
    "device.wait": "{category:wait} ({seconds:duration})",
    # Ranks.
    "slow_rank.steady_title": "The others wait for {ranks:ranks} to finish computing",
    "slow_rank.compute": (
        "Rank {worst} computes for {worst_s:duration} an update, and rank {usual} for {usual_s:duration}."
    ),
    "slow_rank.phase": "Most of the difference is in {phase}.",
    "slow_rank.steady_fix": (
        "Give it the same amount of work as the others, and check its device (clocks, temperature) and its cores."
    ),
    "slow_rank.rotating_title": "Each update waits for whichever rank has the most to compute",
    "slow_rank.rotates": "No rank is slow on average: none is last in more than {share:percent} of the updates.",
    "slow_rank.rotating_fix": (
        "Give all ranks batches of like size in each step (group by length, or pack), or accumulate gradients."
    ),
    "slow_rank.regroups": "Grouping by length changes which samples meet in a step.",
    "slow_rank.larger_batch": "Over {updates:#update}, the late rank is the one with the larger batch.",
    "communication.title": "The model waits while the ranks communicate",
    "communication.cost": "Collectives that no compute overlaps take {seconds:duration} an update.",
    "communication.one_host": "Even the last rank to arrive waits that long, and all ranks are on one host.",
    "communication.hosts": (
        "Even the last rank to arrive waits that long. The ranks are on {hosts} hosts, so check the network too."
    ),
    "communication.ranks_missing": "Not all ranks were recorded, so some of that may be a wait for a slower one.",
    "communication.gradients": "DDP reduces {nbytes:size} of gradients through {backend}.",
    "communication.accumulates": (
        "Gradients are reduced in {passes:.0f} steps for each update, and only the last of those is needed."
    ),
    "communication.no_sync": "In all but the last step of an update, run forward and backward under {no_sync}.",
    "communication.finds_unused": (
        "DDP looks for unused parameters, which adds a search of the graph and a collective to each step."
    ),
    "communication.do_not_find": "If every step uses all parameters, set {do_not_find_unused}.",
    "communication.skips_gradients": (
        "With find_unused_parameters=True, no_sync() can skip the gradient of a parameter that an update's last step "
        "does not use (https://github.com/pytorch/pytorch/issues/69031)."
    ),
    "communication.call_less": "Call this collective less often: add values up on each rank, and reduce them together.",
    "communication.shard_less": (
        "Give each rank a larger batch, or split the model over fewer ranks (such as those of one host)."
    ),
    "communication.in_forward": (
        "Give each rank a larger batch. Forward waits for SyncBatchNorm or for DDP's broadcast of buffers, which "
        "broadcast_buffers=False turns off where they never change."
    ),
    "communication.reduce_less": (
        "Reduce less often, with a larger batch on each rank or {accumulate}; or try another bucket_cap_mb."
    ),
    "communication.compress": "DDP's bf16_compress_hook sends half the bytes of float32.",
    "communication.larger_update": "More samples in an update may need another learning rate.",
    "communication.rounds": "Compression rounds the gradients.",
    "ranks.others_wait": "The other ranks wait {seconds:duration} in collectives.",
    "ranks.in_turn": (
        "It strikes the ranks at different steps, so the job loses more than any one ({seconds:duration})."
    ),
    "ranks.on_hosts": "Only the ranks on {hosts:, } have this ({ranks:numbers}): look at what differs there.",
}
