"""Every figure at which the diagnosis decides something, with what it rests on.

"Judgement" means that the figure was chosen and not measured. Such figures were checked only on the jobs in
`tests/scenarios`, which were written beside the rules. The replay's typical costs are in `simulation`.
"""

# What is reported. All are judgements.
FINDING_SHARE = 0.10  # of the loop; two runs of one job differ by up to 6%, so a gain of this size can be shown
MINOR_SHARE = 0.02
SMALLEST_SHARE = 0.015  # just under a minor finding, so that what is skipped could not have been one
SMALLEST_LOSS_S = 0.05  # a few samples of the stack, or one hiccup of the scheduler
SMALLEST_WARMUP_S = 1.0  # less that is paid once is worth no edit, however short the run, so it is at most minor

# Epoch boundaries. Judgements.
FEWEST_DROPPED_ITERATORS = 4  # a script may well peek at a batch once or twice
MOST_BATCHES_AN_ITERATOR = 2
ITERATORS_A_STEP = 0.25  # of a loader that is not trained on; with fewer, it is an evaluation now and then
FREEING_AN_ORDER_SHARE = 1 / 3  # of the time to shuffle an order, that freeing it takes
NAMED_START_SHARE = 0.05  # of what a new worker costs

# Cores. Judgements.
QUEUED_SHARE = 0.15  # of a fetch, spent waiting for a core; workers that wake together queue a little on any machine
QUEUED_SHARE_FOR_AN_ALLOCATION = 0.35  # an allocation is seldom the user's to change, so it needs more
THROTTLED_SHARE = 0.05  # of the loop
FOREIGN_SHARE = 0.15  # of the job's cores, that other programs use; less could not cause that much queueing
SPINNING_TIMES = 1.5  # a usual step, over a fast one done on one thread; batches of varying size differ by less
NAMED_LIMIT_SHARE = 0.25  # of what the worst limit costs

# Slow batches. Judgements.
OUTLIER_TIMES_TYPICAL = 3  # torch's default queue of two batches a worker already hides anything less
MOST_OUTLIERS_SHARE = 0.3  # of the batches; more are not rare
DEEP_PREFETCH = 16
AS_FAST_IN_ORDER = 0.05  # the noise of a prediction: for no more than this, the order of batches is not given up

# Hand-off. Its parts are weighed against each other at this machine's costs, so no size or count is fixed here.
PICKLED_TIMES_EXPECTED = 2  # judgement: load alone can make a hand-off half as slow again
ORDINARY_HANDOFF_SHARE = 0.15  # of the loop; judgement: its fix halves it, which should still be near a finding
BYTES_LEFT = 0.25  # uint8 in place of float32

# Rows. Judgements.
CHEAP_ROW_S = 40e-6  # about ten calls into torch, so there is no room for real work; scaled by the machine's speed
TABLE_INDEXING_SHARE = 0.5  # of a costlier row's samples, that are in a table library's indexing
FEWEST_ROWS = 8  # in a batch, for batching to save most of the cost
LEFT_AFTER_BATCHING = 0.05

# Fetching. Judgements.
WORKERS_GOOD_ENOUGH = 0.5  # of what a free line would give; workers need no edit, so they are offered first
COSTLY_TAG_SHARE = 0.4
ONE_PART_SHARE = 0.8  # of a line's time; if no transform or decoder beneath it has this much, they are listed
NAMED_PART_SHARE = 0.05
NAMED_PLACE_SHARE = 0.15  # of the blocked time
SLOW_MOUNT_SHARE = 0.25
SMALLEST_READ_RATE = 200e3  # bytes a second; less may be only the workers' queues
FEWEST_OPENS_A_SAMPLE = 0.1
DEEPER_READ_AHEAD = 4  # times as far as a library reads ahead now
HAND_OVER_S = 0.01  # a wait was for another thread's batch if it ends this soon after it: twice Python's GIL interval

# Padding. Judgements.
PADDING_SHARE = 0.15  # of the positions, that a change must remove; rounding up to a multiple of 8 leaves about as much
WIDER_BATCHES = 1.2  # the wider half over the narrower, for their steps' times to differ by more than noise

# The loop. Judgements.
FEWEST_SKIPPED_BATCHES = 8  # a script may peek at a few
MOST_TIMES_RARER = 10  # for evaluation; a curve with fewer points than that tells little
STEPS_FOR_A_TREND = 20  # five for each quarter
GROWTH_WORTH_SAYING = 1.5  # from the first quarter to the last
FIXED_PHASE_SHARE = 0.25  # of the time between launches, for a phase's own fix to be given
NAMED_WAIT_SHARE = 0.1  # of what a sync or a copy loses

# New shapes. Judgements.
FEWEST_SHAPES = 3  # that were slow at first; one or two slow steps may be chance
SLOWER_AT_FIRST = 0.5  # than the same shape later, which is well beyond the noise of one step

# Profiler traces. Judgements; the ranges were checked on three public pairs of traces, from before and after a fix.
LEFT_WITH_WORKERS = (0.2, 0.5, 0.0)  # of a loader's wait: likely, at worst and at best. The free cores are unknown
LEFT_WHEN_PINNED = 0.5  # of a pageable copy's time, which goes through a staging buffer
LEFT_AFTER_FUSING = 0.5  # of an update's time on the device, which then reads each tensor once
TENSOR_CORE_SPEEDUPS = (2.0, 1.3, 4.0)  # of a float32 matrix kernel: likely, on consumer cards, on large products
FEWEST_SINGLE_KERNELS = 32  # in an update; with fewer, fusing saves under a millisecond
SINGLE_SHARE = 0.8  # of an update's kernels; a foreach optimizer still launches a few
LAUNCH_S = (10e-6, 3e-6)  # of the host's time: a whole operator, and the bare call into the driver
FEWEST_LAUNCHES = 10  # with fewer in a trace, the gaps between them say nothing of a pace
SLOW_LAUNCH_S = 5e-3  # hundreds of times the usual, so it loaded its kernel
LAUNCH_REPLAY_ERROR = 0.05  # the noise of a prediction

# Ranks. Judgements.
LATE_SHARE = MINOR_SHARE  # of the loop, lost beyond the usual rank
USUAL_PERCENTILE = 10
USUAL_RANKS = 4  # that stand for those that are not late
AT_FAULT_SHARE = 0.5  # of what the worst rank loses
ROTATES_FROM = 1.3  # the job's loss over the worst rank's
STEADY_SHARE = 0.5  # of the loss, by which one rank is slower on average; with less, lateness rotates
STRONG_CORRELATION = 0.5  # the usual convention
REPEATED_REDUCTIONS_SHARE = 0.25  # of the time in collectives; two steps an update give half, a skipped update little
SHARDED_FORWARD_SHARE = 0.1  # of the time in collectives; a sharded model has about a third in forward

# Hazards. Judgements.
FEWEST_MATCHING_BATCHES = 2  # one could match by chance, or be a constant
FEWEST_REPLAYED_STEPS = 8
FEWEST_MEMORY_SAMPLES = 6
GROWTH_OF_THE_PROCESS = 0.2  # of its memory, beyond what an allocator's free lists come to
GROWTH_OF_THE_MACHINE = 0.01  # of its memory, which is enough however large the process is
FREE_SHM_SHARE = 0.1
QUEUED_SHM_SHARE = 0.8

# Predictions. `benchmarks/accuracy.py predict` measures a median error of 3% to 5% within these limits.
AS_GOOD = 0.03  # that error at its least: a setting this close to the best cannot be told from it
LARGEST_REPLAY_ERROR = 0.25  # judgement, as are the rest
SHORTEST_LOOP_S = 0.2
FEWEST_STEPS = 8
LINES_OF_A_BLOCK = 4  # an edit to one line of the loop takes those this near with it, as a block that logs
MOST_WORKERS_A_CORE = 8
MOST_WORKERS = 64

# Notes. Judgements.
NOTICEABLE_STEAL = 0.05  # the noise of a prediction
NOTICEABLE_FOREIGN_CORES = 0.5
NVML_DISAGREES_BY = 0.15  # of the loop; our own figure is good to 0.10
SHORTEST_NVML_LOOP_S = 5.0  # it averages over up to a second
NOTICEABLE_BYTES = 1e6
UNRECORDED_SHARE = 0.5  # of a loader's batches; a killed worker loses only its last moments
PROFILING_SHARE = MINOR_SHARE
COMPUTING_SHARE = 0.05

# Comparisons: how much runs of one script are assumed to differ, until more runs tell. With these figures,
# `benchmarks/compare.py` gave no false alarm in 20 and caught 20 of 20 slowdowns of 15%, on one machine.
NOISE_ASLEEP = 0.015
NOISE_ON_CPU = 0.045  # more, for a job that keeps a core busy
NOISE_IN_TURNS = 0.025  # in place of that, for runs that take turns within minutes; see `benchmarks/trials.py`
NOISE_OF_A_DISTURBANCE = 0.25
NOISE_OF_A_WAIT = 0.10
SAME_WITHIN = NOISE_ASLEEP + NOISE_ON_CPU
SAME_AMOUNT = 0.03  # of work; judgement: as with and without an epoch's last, short batch
