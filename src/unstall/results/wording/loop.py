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
    "loop_code.fix": "Do it every so many steps, or move it to a worker.",
    "loop_code.blocked_fix": (
        "Do it every so many steps, or hand it to a background thread (unstall.pipeline.Prefetch, if it loads)."
    ),
    "loop_code.on_cpu_fix": (
        "Do it every so many steps or make it cheaper; if it makes batches, move it to a DataLoader's workers."
    ),
    # The device.
    "host_sync.title": "The device runs dry after the host waits for it",
    "host_sync.count": (
        "{syncs:#sync}, {a_step:figure} a step. The host spends {seconds:duration} in them, but only the idle time "
        "that follows can be won back."
    ),
    "host_sync.other_lines": "Other lines sync in most steps too, and would take this one's place: {places:, }.",
    "host_sync.fix": "Keep the value on the device (total += loss.detach()), and read it only every so many steps.",
    "host_sync.lags": "What is logged or checked then lags by those steps.",
    "transfer.title": "The device waits for copies from the host",
    "transfer.count": (
        "{copies:#copy/copies}, {a_step:size} a step: {pinned:percent} from pinned memory, {non_blocking:percent} "
        "non-blocking."
    ),
    "transfer.pin_in_loader": "pin_memory=True",
    "transfer.pin_by_hand": "Copy from pinned memory (tensor.pin_memory())",
    "transfer.do_not_block": ".to(device, non_blocking=True)",
    "transfer.change": (
        "{changes:, and }; to hide the rest, copy the next batch on a second stream, or send fewer and smaller tensors "
        "(uint8, converted on the device)."
    ),
    "transfer.overlap": (
        "Copy the next batch on a second stream, or send fewer and smaller tensors (uint8, converted on the device)."
    ),
    "transfer.no_swap": "Pinned memory cannot be swapped out.",
    "device.then_waits": "With its queue emptied, the device waits for {waits: and }, which queued work would hide.",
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
    "ranks.others_wait": "The other ranks wait {seconds:duration} in collectives.",
    "ranks.in_turn": (
        "It strikes the ranks at different steps, so the job loses more than any one ({seconds:duration})."
    ),
    "ranks.on_hosts": "Only the ranks on {hosts:, } have this ({ranks:numbers}): look at what differs there.",
}
