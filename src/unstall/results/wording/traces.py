"""What is found between kernels, and in profiler traces."""

TEMPLATES = {
    "launch_bound.title": "The host launches kernels too slowly, mostly in {phase}",
    "launch_bound.kernels": (
        "A step launches {a_step:,.0f} kernels and copies. The median one takes {seconds:duration}, and "
        "{short:percent} take less time than a launch does."
    ),
    "launch_bound.phases": "The device has nothing queued in {phases:, }.",
    "launch_bound.overstated": "The profiler itself slows the host, so this is an upper bound.",
    "launch_bound.fix": (
        'Launch fewer and larger kernels: torch.compile(model), with mode="reduce-overhead" for CUDA graphs; a larger '
        "batch; or tensor operations in place of a Python loop."
    ),
    "launch_bound.optimizer_fix": "Give the optimizer fused=True, or compile its step with torch.compile.",
    "launch_bound.step": (
        "The host takes {host_s:duration} to queue a step's work, and the device {device_s:duration} to do it."
    ),
    "launch_bound.line": "This line holds {share:percent} of that.",
    "launch_bound.graphs_fix": (
        'The model is compiled already: add mode="reduce-overhead" for CUDA graphs, mend its graph breaks, or use a '
        "larger batch."
    ),
    "launch_bound.effects": "CUDA graphs need fixed shapes, and a larger batch may need another learning rate.",
    "unfused_optimizer.title": "The optimizer launches its kernels tensor by tensor",
    "unfused_optimizer.count": "Each update launches {kernels:,.0f} kernels that work on one tensor.",
    "unfused_optimizer.fix": "Give the optimizer fused=True, or foreach=True where it has no fused form.",
    "unfused_optimizer.effects": "The last bits of an update may differ, and foreach needs more memory at its peak.",
    "full_fp32.title": "Matrix work runs in full float32, with the tensor cores unused",
    "full_fp32.share": "Those kernels take {share:percent} of the device's working time.",
    "full_fp32.tf32": (
        'Call torch.set_float32_matmul_precision("high") for TF32, or run forward under torch.autocast with bfloat16.'
    ),
    "full_fp32.autocast": "Run forward under torch.autocast with float16, and use a GradScaler.",
    "full_fp32.numerics": "This changes the numerics, as products keep fewer bits: check how the model trains.",
    "trace.operators": "The operators with the most idle time in them: {names:, }.",
    "trace.modules": "The modules with the most: {names:, }.",
    "trace.loader": "DataLoader",
    "trace.batch_wait": "Each next() takes {seconds:duration}.",
    "trace.no_workers_fix": "Give the DataLoader num_workers, starting with 4, and pin_memory=True.",
    "trace.check_dataset": (
        "A trace does not show the dataset. An iterable one must split its data among the workers, or each repeats it, "
        "and random augmentation draws other numbers. `unstall run` checks this."
    ),
    "trace.input_title": "The loop waits for a DataLoader's workers",
    "trace.input_fix": "A trace does not show what workers do. Record the job with `unstall run` to get the line.",
    "trace.loop_code_fix": "Record the job with `unstall run`, which names the lines, or profile with with_stack=True.",
    "trace.setting_up": "The first step pauses for {seconds:duration}, as when kernels load or memory is reserved.",
    "trace.skip_first_steps": "To see the steady state, profile later steps: schedule(wait=10, warmup=2, active=10).",
    "trace.after_loading": "Much of this can be won only once the waits for the loader are gone.",
    "trace.both_block": "Syncs and copies both empty the device's queue. Removing both gives at most {speedup:.2f}x.",
    "trace.queued": (
        "For {seconds:duration} the device idled with its next work already launched, which is not the host's doing."
    ),
    "trace.gaps_title": "The device idles, and the trace does not show why",
    "trace.look_at_gaps": "Look in Perfetto for streams that wait for each other, or other processes on the device.",
    "trace.in_call": "{seconds:duration} in {where.function}.",
    "trace.unknown_gaps": "{seconds:duration} of idle time lies beside missing events, and may not be real.",
    "own_trace.gaps": (
        "A traced step took {traced_s:duration}, and an untraced one {usual_s:duration}. In a traced step the device "
        "waits {gaps_s:duration} for the host, or {real_s:duration} without the profiler's slowing, and idles "
        "{queued_s:duration} with work queued."
    ),
    "own_trace.scaled": (
        "This is from {steps:#traced step}. Loss and gain are scaled to the run, without the profiler's slowing."
    ),
    "own_trace.unread": "The gaps between kernels are unknown, since the trace could not be read. {reason}",
    "declined.trace": "A trace can tell only about --free-loading, --device-speed, and workers for a loader with none.",
    "whatif.trace": "This replays the trace's launches. The profiler slows the host, so the host's pace is overstated.",
}
