"""What it costs to hand a batch from a worker to the training process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.simulation.typical import known_or, pace_of
from unstall.timeline import facts
from unstall.timeline.arrays import mean, take
from unstall.timeline.codes import Outcome
from unstall.timeline.table import Array

# Typical costs, for what a recording did not show.
_SHARED_BYTE_S = 1.1e-9
_SEND_S, _SEND_TENSOR_S = 0.0005, 0.0001
_RECEIVE_S, _RECEIVE_TENSOR_S = 0.0008, 0.0004
# Of the time to write fresh shared memory: what its reader pays, and what it takes to write private memory instead.
# malloc mostly reuses private memory, but always gets fresh pages from the system for a block past its threshold.
_MAPPING_SHARE, _REUSED_SHARE, _FRESH_SHARE = 0.14, 0.15, 0.7
_MALLOC_THRESHOLD_BYTES = 32 << 20
_LARGE_BATCH_BYTES = 1 << 20
_FEW_TENSORS = 2  # inputs and targets


@dataclass(frozen=True)
class Handoff:
    """Seconds for one batch."""

    send_cpu: float
    sharing: float  # the part of `send_cpu` that was recorded as collation
    receive_cpu: float
    receive_blocked: float
    unmapping: float = 0.0  # in the loop, when the batch before is let go
    private_copy: float = 0.0  # what `sharing` becomes without workers


class ExpectedParts(NamedTuple):
    """The seconds that sending and receiving one batch should take on this machine."""

    fixed: float  # for a few small tensors
    more_tensors: float
    copying: float


def expected_parts(tensors: float, nbytes: float, machine: facts.Machine | None) -> ExpectedParts:
    pace = pace_of(machine)
    a_tensor = (_SEND_TENSOR_S + _RECEIVE_TENSOR_S) * pace
    return ExpectedParts(
        (_SEND_S + _RECEIVE_S) * pace + _FEW_TENSORS * a_tensor,
        max(0, tensors - _FEW_TENSORS) * a_tensor,
        _sharing_s(nbytes, machine) * (1 + _MAPPING_SHARE),
    )


def _sharing_s(nbytes: float, machine: facts.Machine | None) -> float:
    return nbytes * ((machine and machine.shared_byte_s) or _SHARED_BYTE_S)


def handoff_of(loader: Loader, machine: facts.Machine | None, queueing: float, after_batches: Array) -> Handoff:
    """`queueing` is the loop's wait for a core for each second of CPU, and `after_batches` its code after each."""
    fetched, next_calls, pace = loader.fetched, loader.delivered, pace_of(machine)
    nbytes, tensors = (known_or(mean(counts.astype(float)), 0) for counts in (fetched.nbytes, fetched.tensors))
    private_share = _FRESH_SHARE if nbytes >= _MALLOC_THRESHOLD_BYTES * max(1, tensors) else _REUSED_SHARE
    if not len(loader.workers):
        sharing = _sharing_s(nbytes, machine)
        send = (_SEND_S + _SEND_TENSOR_S * tensors) * pace + sharing * (1 - private_share)
        receive = (_RECEIVE_S + _RECEIVE_TENSOR_S * tensors) * pace + sharing * _MAPPING_SHARE
        return Handoff(send, 0, receive * 0.6, receive * 0.4)
    # In a worker, the default collation writes straight into shared memory.
    collate = known_or(mean(fetched.collate * fetched.cpu / (fetched.end - fetched.start).clip(min=1e-9)), 0)
    sharing = collate if loader.settings.default_collate and nbytes >= _LARGE_BATCH_BYTES else 0
    cpu = _usual((next_calls.cpu - next_calls.sampler - next_calls.paused).clip(min=0))
    blocked = _usual(_after_sending(loader)) - cpu * (1 + queueing)
    unmapping = float(after_batches.clip(max=sharing / 2).mean())
    send = known_or(mean(fetched.send_cpu), 0) + sharing
    return Handoff(send, sharing, cpu, max(0.0, blocked), unmapping, sharing * private_share)


def _after_sending(loader: Loader) -> Array:
    calls, batches = loader.delivered, loader.batches
    fetched_at = np.fmax(calls.start, take(batches.end, calls.batch, 0))
    sending = (take(batches.sent, calls.batch, -np.inf) - fetched_at).clip(min=0)
    handoff = loader.wait_parts.handoff[loader.next_calls.outcome == Outcome.BATCH]
    return np.asarray((handoff - sending - calls.paused).clip(min=0))


def _usual(seconds: Array) -> float:
    """The mean, less the imports of the first hand-off and the odd hiccup."""
    return float(seconds.clip(max=np.percentile(seconds, 95, method="lower")).mean())
