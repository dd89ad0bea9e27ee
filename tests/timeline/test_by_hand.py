"""A timeline needs no file, no clock and no torch."""

import itertools

import pytest

from unstall.analysis.job import analyse
from unstall.results.report import make_report
from unstall.timeline.codes import Activity, WorkKind
from unstall.timeline.device import Device, DeviceWork
from unstall.timeline.facts import DeviceInfo
from unstall.timeline.model import Data, HostSpans, Source, StepStarts, Timeline

GPU = DeviceInfo("cuda")
# One step of ten seconds.
STEP = [
    (Activity.FORWARD, 2),
    (Activity.BACKWARD, 2),
    (Activity.COLLECTIVE, 1),
    (Activity.OTHER, 4),
    (Activity.UPDATE, 1),
]


def report_with(*devices, **more):
    edges = [0, *itertools.accumulate(seconds for _, seconds in STEP)]
    spans = HostSpans.of(start=edges[:-1], end=edges[1:], activity=[each for each, _ in STEP], begins=True)
    timeline = Timeline(spans, steps=StepStarts.of(time=[0]), devices=devices, **more)
    return make_report(analyse(Source.of(timeline)))


def device(*work, shows_gaps=True):
    """Each piece of work is when it was queued, its start, its end and its kind."""
    queued, start, end, kind = zip(*work, strict=True)
    return Device(GPU, DeviceWork.of(start=start, end=end, kind=kind, launched=queued, queued=queued), shows_gaps)


def lost_on(*devices):
    return {name: seconds for name, seconds in report_with(*devices, device_info=GPU).lost.items() if seconds}


def test_on_the_cpu_all_but_the_models_work_is_lost():
    report = report_with()
    assert (report.steps, report.loop_s, report.waiting_share) == (1, 10, 0.5)


def test_queued_work_covers_a_wait_and_a_gap_inside_a_phase_is_lost():
    work = (0.5, 1, 2, WorkKind.COMPUTE), (2, 2, 7, WorkKind.COMPUTE), (9, 9, 10, WorkKind.COMPUTE)
    assert lost_on(device(*work)) == pytest.approx({"forward": 1, "other": 2})
    assert lost_on(device(*work, shows_gaps=False)) == pytest.approx({"other": 2})


def test_communication_is_lost_only_where_no_compute_overlaps_it():
    work = (0, 0, 6, WorkKind.COMPUTE), (4.5, 5, 9, WorkKind.COMMUNICATION), (9, 9, 10, WorkKind.COMPUTE)
    assert lost_on(device(*work)) == pytest.approx({"peers": 3})


def test_several_devices_lose_their_mean():
    busy, half = device((0, 0, 10, WorkKind.COMPUTE)), device((0, 0, 5, WorkKind.COMPUTE))
    assert sum(lost_on(busy, half).values()) == pytest.approx(2.5)


def test_what_a_source_cannot_tell_is_unknown_and_not_zero():
    report = report_with(device_info=DeviceInfo("mps", is_timed=False), unknown=frozenset({Data.DEVICE_TIME}))
    assert (report.waiting_share, report.lost, report.findings) == (None, None, [])
