"""The small integers that say what a thread is doing. Runs store them, so their values never change."""

from __future__ import annotations

import enum

# A count, index or size that could not be measured. An unknown time is NaN.
UNKNOWN = -1
# Instants are rounded, so two that are this close are the same.
SAME_INSTANT_S = 1e-7


class Activity:
    """What a thread is doing from one mark until the next."""

    OTHER = 0
    NEXT = 1  # waiting in next(loader)
    ITER = 2
    TEARDOWN = 3
    FORWARD = 4
    LOSS = 5  # a root module with no parameters
    COMPILED = 6  # a compiled function, whose modules cannot be seen
    BACKWARD = 7
    UPDATE = 8
    GRADIENTS = 9  # zero_grad, clipping, the scaler
    CHECKPOINT = 10
    COMPILE = 11
    TRANSFER = 12
    SYNC = 13
    COLLECTIVE = 14
    PROFILER = 15  # our own work for `--trace` and `--layers`
    COUNT = 16


LOADING = frozenset({Activity.NEXT, Activity.ITER, Activity.TEARDOWN})
USEFUL = frozenset(
    {Activity.FORWARD, Activity.LOSS, Activity.COMPILED, Activity.BACKWARD, Activity.UPDATE, Activity.GRADIENTS}
)


class Category(enum.IntEnum):
    """Every instant of the loop belongs to exactly one. The names are the keys of `ledger` and `lost` in a report."""

    input = 0
    epoch_boundary = 1
    transfer = 2
    forward = 3
    backward = 4
    optimizer = 5
    sync = 6
    peers = 7  # waiting in a collective
    checkpoint = 8
    compile = 9
    gc = 10
    other = 11


MODEL_CATEGORIES = (Category.forward, Category.backward, Category.optimizer)
LOADER_CATEGORIES = (Category.input, Category.epoch_boundary)
_CATEGORIES = {
    Activity.NEXT: Category.input,
    Activity.ITER: Category.epoch_boundary,
    Activity.TEARDOWN: Category.epoch_boundary,
    Activity.FORWARD: Category.forward,
    Activity.LOSS: Category.forward,
    Activity.COMPILED: Category.forward,
    Activity.BACKWARD: Category.backward,
    Activity.UPDATE: Category.optimizer,
    Activity.GRADIENTS: Category.optimizer,
    Activity.CHECKPOINT: Category.checkpoint,
    Activity.COMPILE: Category.compile,
    Activity.TRANSFER: Category.transfer,
    Activity.SYNC: Category.sync,
    Activity.COLLECTIVE: Category.peers,
}


def category_of(activity: int) -> Category:
    return _CATEGORIES.get(activity, Category.other)


class WorkKind:
    """What a device is busy with."""

    COMPUTE = 0
    COPY = 1
    COMMUNICATION = 2


class Moment:
    """When in a step its memory is read."""

    BEFORE_STEP = 0
    AFTER_FORWARD = 1
    AFTER_BACKWARD = 2


# The coarse parts of a language model. `head` is the logits with the loss.
PROBE_NAMES = ("embedding", "first_block", "blocks", "head")


class Stage:
    """Which part of a loader's work a thread is in or, in a sample outside loaders, what kind of code it runs."""

    NONE = 0
    SAMPLER = 1
    FETCH = 2
    COLLATE = 3
    RECEIVE = 4
    START = 5
    EXIT = 6
    OF_LOADERS = range(SAMPLER, EXIT + 1)
    TENSORS = 7  # an operator of torch's, or whatever runs beneath one
    TENSORS_WITHOUT_GRAD = 8
    PYTHON = 9  # plain code, a call that cannot be placed, or tensor work that makes batches or metrics
    LIBRARY = 10  # one that is not tensor work
    HOOK = 11  # ours, on the way into or out of a call that is marked


class ThreadState:
    ON_CPU = 0
    BLOCKED = 1
    WAITING_FOR_GIL = 2
    BESIDE = 3  # on CPU, in a thread that neither trains nor fetches


class Outcome:
    BATCH = 0
    END = 1
    ERROR = 2
