"""The causes that concern the job as a whole: its start, its evaluation, and what is left unexplained."""

TEMPLATES = {
    "warmup.title": "The loop is slow to get going, which is paid once",
    "warmup.workers": "Starting and ending the workers of the {name} loader took {seconds:duration}.",
    "warmup.first_batch": "The {name} loader took {seconds:duration} more for its first batch than for the others.",
    "warmup.compile": "The first compile took {seconds:duration}.",
    "warmup.first_step": "Step {step:,} lost {seconds:duration} more than any later one.",
    "warmup.longer_run": "A run ten times as long would lose {share:percent} to this.",
    "warmup.lighter_workers": "Do this work once, before the workers are forked, or keep its result on disk.",
    "warmup.smaller_pickle": (
        "Each worker imports the script and unpickles the dataset, one after another: keep the dataset's index in "
        'arrays or in a file that workers open, or use multiprocessing_context="fork" where that is safe.'
    ),
    "warmup.keep_compile_cache": (
        "Keep the compiler's cache between runs (TORCHINDUCTOR_CACHE_DIR), or compile only the repeated block."
    ),
    "warmup.prepare_ahead": "If short runs matter, keep what this line loads or builds on disk, ready to use.",
    "input.title": "The loop waits for the {name} loader, whose workers were not recorded",
    "input.wait": "It waits {seconds:duration} for each batch. What the workers spent that time on is unknown.",
    "input.record_workers": (
        "Start its workers while recording: make the DataLoader inside `with unstall.record()`, or use `unstall run`."
    ),
    "skipped_batches.title": "Batches of the {name} loader are loaded and dropped before training begins",
    "skipped_batches.count": (
        "{batches:#batch/batches} reached no step, at {seconds:duration} each. A job that resumes later skips more."
    ),
    "skipped_batches.in_sampler": (
        "Skip in the sampler, by leaving out the indices that are done, or save and restore the state of torchdata's "
        "StatefulDataLoader."
    ),
    "skipped_batches.keep_state": (
        "Give the dataset state_dict() and load_state_dict(), and save and restore the state of torchdata's "
        "StatefulDataLoader."
    ),
    "skipped_batches.other_draws": "Random augmentation then draws other numbers.",
    "accelerate.skip_first": "Resume with accelerator.skip_first_batches(loader, done), which skips in the sampler.",
    "accelerate.stateful_loader": (
        "Use DataLoaderConfiguration(use_stateful_dataloader=True) with save_state() and load_state(), and give the "
        "dataset state_dict() and load_state_dict()."
    ),
    "transformers.resume_stream": (
        "Trainer reads an iterable dataset again up to the checkpoint. Use a map-style dataset; or restore the "
        "dataset's own position (load_state_dict), and only then set TrainingArguments(ignore_data_skip=True)."
    ),
    "evaluation.title": "Evaluation takes {share:percent} of the loop",
    "evaluation.alone_title": "The others wait while evaluation runs on {ranks:ranks} alone",
    "evaluation.count": (
        "{evaluations:#evaluation} of {steps:#step}, {seconds:duration} each, in {training:#training step}."
    ),
    "evaluation.less_often": "Evaluate {times} times less often, or on that much less data until the last time.",
    "evaluation.fewer_points": "Early stopping, a plateau scheduler and the choice of a best model see fewer points.",
    "evaluation.on_all_ranks": (
        "Evaluate on all ranks: give each its share with a DistributedSampler, and all_reduce the sums of the metrics."
    ),
    "evaluation.may_pad": "DistributedSampler repeats a few samples to even out the ranks: leave them out of sums.",
    "accelerate.evaluate_on_all": "Evaluate on all ranks: prepare() the loader, and use gather_for_metrics().",
    "transformers.evaluate_less": (
        'Evaluate {times} times less often: TrainingArguments(eval_strategy="steps", eval_steps=...). With '
        "load_best_model_at_end, save_steps must be a multiple of it."
    ),
    "lightning.evaluate_less": (
        "Evaluate {times} times less often, with Trainer(val_check_interval=...) or check_val_every_n_epoch; or on "
        "less data, with limit_val_batches."
    ),
    "unexplained.title": "Time is lost that no known cause explains",
    "unexplained.parts": "It lies in {parts:, }.",
    "unexplained.part": "{category:wait} ({seconds:duration})",
    "unexplained.line": "{seconds:duration} at {where.file}:{where.line}, in {where.function}().",
    "unexplained.missing": "Some causes could not be looked for, since the recording lacks {missing:data}.",
    "unexplained.profile_loader": "Profile the loader alone, stage by stage: `unstall loader SCRIPT`.",
    "unexplained.trace": "Record again with `unstall run --trace`, which shows the operators that run at these lines.",
    "unexplained.record": "Record the job with `unstall run`, which also sees its lines and its loaders' workers.",
}
