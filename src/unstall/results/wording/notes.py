"""The notes of a report and of a prediction, and the reasons to decline one."""

TEMPLATES = {
    "note.untimed": (
        "The job runs on {device}, a device that unstall cannot time. It may go on working while the host waits, so "
        "lost time, its causes, layer times and predictions are unknown. All times and rates are the host's, which may "
        "run ahead of it."
    ),
    "note.damage": "{text}",
    "note.stopped": "The job was ended {reason}.",
    "note.ended_programs": "To stop the job at its limit, unstall had to end these programs: {programs:, }.",
    "note.unclosed": "The job ended without closing its recording, so its last half second may be missing.",
    "note.no_end": (
        "The recording has no end: the job is still running, or was killed. This covers what it had written."
    ),
    "note.ranks_without_end": "The recording of {ranks:ranks} has no end: that is still running, or was killed.",
    "note.missing_ranks": (
        "Only {here} of {world_size} ranks are here, and not {missing:ranks}: give `unstall report` each host's "
        "folder, or see why they never trained."
    ),
    "note.attempts": "The job was started {attempts} times. This covers its longest attempt, number {number}.",
    "note.trains_apart": (
        "{processes} processes train side by side with no process group, as under Hogwild. Each counts as a rank, and "
        "their steps are added up."
    ),
    "note.other_loops": (
        "{processes:#other process/other processes} also ran a loop (up to {seconds:duration}), left out."
    ),
    "note.hook_failed": "The {problem.probe} hook failed and was off: {problem.message}",
    "note.dropped": "{records:#record} were dropped because the disk was too slow; that time is in `other`.",
    "note.no_model": "No model was seen, so each batch counts as a step and no time counts as useful work.",
    "note.no_monitor": "No monitor ran on a host of this job, so its CPU, memory and disk figures are unknown.",
    "note.no_loader": (
        "No DataLoader was seen, so samples a second are unknown: wrap any other loader in unstall.batches()."
    ),
    "note.other_threads": "{threads:#other thread} also trained ({steps:#step}), left out.",
    "note.not_main_thread": (
        "The loop ran outside the main thread, where a line that computes can be mistaken for the next one that calls "
        "into torch or numpy. Lines in loader workers are not affected."
    ),
    "note.compacted": (
        "The recording reached its cap on disk (--max-disk). The counts and the host time cover the whole loop; "
        "causes, lines and loaders cover its last {seconds:duration}."
    ),
    "note.compacted_waiting": (
        "That last part waited {later:percent} of the time, and the {seconds:duration} before it {earlier:percent}."
    ),
    "note.compaction": "While keeping the recording under --max-disk: {problem.message}",
    "note.cap_untimed": (
        "The cap on disk (--max-disk) was reached {seconds:duration} in; loaders cover that first part."
    ),
    "note.cap": (
        "The cap on disk (--max-disk) was reached {seconds:duration} into the loop. The counts and the host time cover "
        "all of it; causes, lines and loaders cover that first part, which waited {before:percent} of the time. The "
        "rest waited {after:percent}."
    ),
    "note.after_cap": "After the cap, the loop was most often found waiting at {where.file}:{where.line}.",
    "note.stolen": (
        "The virtual machine's host took its cores away for {share:percent} of the time. That slows the job, and can "
        "make computing look like waiting for I/O."
    ),
    "note.unrecorded_workers": (
        "The workers of the {name} loader left no record (they may have started before recording did), so what they "
        "spent their time on is unknown."
    ),
    "note.no_run_queue": (
        "This system does not tell how long a thread waits for a core, so that time counts as blocked."
    ),
    "note.unapplied": "--set {setting!s} was applied to no loader (this job has: {loaders:, }).",
    "note.unswitched": "--set {setting!s} changed nothing: {name:nothing_to_switch}.",
    "note.none": "none",
    "note.own_profiler": "The job has a profiler of its own, and two cannot run at once, so --trace gave way to it.",
    "note.no_trace": (
        "No trace was written: it was to begin at training step {step}. Run longer, or lower --trace-wait."
    ),
    "note.no_layers": "No layer was timed: --layers needs at least two steps that call a module.",
    "note.unmatched_option": "{option} matched no module that ran.",
    "note.device_hook_failed": (
        "From the device hook's failure on, which waits idled the device is unknown: none counts as lost."
    ),
    "note.no_nvml": "NVML is not usable ({failure}), so GPU utilisation is unknown.",
    "note.nvml_higher": (
        "NVML found kernels running on GPU {index} {theirs:percent} of the time, but this job's streams had work for "
        "only {ours:percent}. Another process may share the GPU, or the job may use a stream that unstall did not find."
    ),
    "note.nvml_lower": (
        "This job's streams had work {ours:percent} of the time, but NVML found kernels running on GPU {index} for "
        "only {theirs:percent}. The GPU may idle between queued kernels, or wait for another stream: see `unstall run "
        "--trace`."
    ),
    "note.gpu_not_listed": "NVML lists no GPU with the job's UUID, so GPU utilisation is unknown.",
    "note.profiling": (
        "{seconds:duration} of the loop went to --trace or --layers; it is in `other`, and is not lost time."
    ),
    # Profiler traces.
    "note.trace_untimed": (
        "The trace has no device events, though the job may have used a GPU, so this is only the host's view and lost "
        "time is unknown. Add ProfilerActivity.CUDA to the profiler's activities."
    ),
    "note.trace_missing_ranks": (
        "This covers {here} of {world_size} ranks: to compare them, name a folder with a trace of each."
    ),
    "note.other_traces": (
        "This covers the longest trace of each rank, and leaves out {traces:#other trace}: name a file to read it."
    ),
    "note.steps_by_update": "The trace marks no steps, so each optimizer update is taken to end one.",
    "note.one_step": "The trace marks no steps, so all of it counts as one. Call the profiler's step() to mark them.",
    "note.no_operators": (
        "The trace has no operators, so the host's phases are unknown. Add ProfilerActivity.CPU to see them."
    ),
    "note.unrecorded_device": (
        "The device's events are missing for {seconds:duration}, which is not counted as idle. That happens when the "
        "profiler's buffer is full, or the file is cut."
    ),
    # Predictions.
    "declined.too_short": (
        "The run is too short to predict from ({steps:#step} in {seconds:duration}): record more of it."
    ),
    "declined.replay_error": (
        "Replaying the recorded settings is {error:percent} off the run itself, so something that the replay does not "
        "know decides its speed: try the change with `unstall run --set`."
    ),
    "declined.no_loader": "No loader of this run was recorded in enough detail to replay it.",
    "declined.not_modelled": (
        "The replay does not model {setting.name}: measure it with `unstall try --set {setting!s}`."
    ),
    "declined.unsafe": "{why} {obstacle.edit}.",
    "whatif.unsafe": "The {name} loader cannot take {obstacle.setting}={value}: {obstacle.reason}.",
    "whatif.unchanged": "{why} It is left unchanged.",
    "whatif.no_workers": "The {name} loader has no workers, and is left unchanged.",
    "whatif.pinned": "The workers stay pinned to {cores:g} of them.",
    "whatif.model_threads": "The model's own threads are taken to run no faster on more cores.",
    "whatif.host_pace": "The host is taken to queue work as fast as it did, which may be less than it could.",
    "whatif.neighbours": "Other programs used {cores:figure} cores during the run, and are taken to go on.",
    "whatif.stolen": "The virtual machine's host took {share:percent} of the run's time, which widens the range.",
    "whatif.rebuilt": "The {name} loader is made anew for each epoch, so its workers cannot persist.",
    "whatif.head_may_recur": "What {name} does before its first batch may be done again each epoch, even then.",
    "whatif.store_untested": "The store is taken to serve more workers as fast as these, which this run cannot show.",
    "whatif.store_saturated": "The store is saturated: more workers only share its speed.",
    "whatif.needs_force": "The {name} loader is not shuffled, so `--set` gives up its order only with --force.",
}
