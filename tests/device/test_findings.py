"""`host_sync` and `transfer`, on recordings built by hand and on the simulated device."""

import time

import pytest
import torch
from support.models import Model, batches
from support.recordings import Rank, report_of

from unstall.store import tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity

STEPS = 100
SYNC_LINE, SECOND_SYNC_LINE, COPY_LINE = 30, 31, 20


class Queueing(Rank):
    """Its model takes the host 1 ms, and the device as long as it is told."""

    def __init__(self, workers=0):
        super().__init__()
        self.writer.note(facts.DeviceInfo("simulated"))
        self.loader(num_workers=workers)
        self.epoch = self.iterate(workers=workers)
        self.busy_until = 0

    def event(self):
        self.add(tables.DEVICE_PROGRESS, queued=self.now, done=max(self.now, self.busy_until))

    def launch(self, ms):
        self.busy_until = max(self.now, self.busy_until) + ms

    def queue_step(self, ms):
        self.begin_step()
        for activity, share in ((Activity.FORWARD, 0.25), (Activity.BACKWARD, 0.75)):
            self.event()
            self.launch(ms * share)
            self.do(activity, 0.5)
            self.event()

    def block(self, activity, table, line, copy_ms=0, **row):
        start = self.now
        self.event()
        self.launch(copy_ms)
        self.do(activity, self.busy_until - self.now + 0.001)
        self.add(table, start=start + 1e-4, end=self.now, stack=self.stack(line), **row)
        self.event()

    def sync(self, line=SYNC_LINE):
        self.block(Activity.SYNC, tables.SYNCS, line)


def looping(wait_ms, work_ms=20, syncs=(), copy_ms=0, workers=0):
    rank = Queueing(workers)
    for _ in range(STEPS):
        rank.next_batch(rank.epoch, wait_ms, line=10)
        if copy_ms:
            rank.block(Activity.TRANSFER, tables.TRANSFERS, COPY_LINE, copy_ms, nbytes=10**6)
        rank.queue_step(work_ms)
        for line in syncs:
            rank.sync(line)
    return report_of(rank)


def lost_to(report, cause):
    return sum(finding.lost_s for finding in report.findings + report.minor if finding.cause == cause)


def test_a_wait_behind_queued_work_is_no_finding():
    report = looping(5)
    assert report.findings == report.minor == []
    assert report.devices[0].hidden["input"] == pytest.approx(0.495)
    assert report.devices[0].phases == pytest.approx({"transfer": 0, "forward": 0.5, "backward": 1.5, "optimizer": 0})


def test_the_same_wait_after_a_sync_is_the_syncs():
    report = looping(5, syncs=[SYNC_LINE, SECOND_SYNC_LINE])
    (finding,) = report.findings
    assert (finding.cause, finding.where.line) == ("host_sync", SYNC_LINE)
    assert finding.lost_s == pytest.approx(0.495, abs=0.001)
    assert finding.low < finding.speedup == finding.high == pytest.approx(1.25, abs=0.01)
    assert f"train.py:{SECOND_SYNC_LINE}" in finding.evidence[-1]
    site = report.devices[0].syncs.sites[0]
    assert (site.count, site.host_s, site.idle_s) == pytest.approx((STEPS, 1.9, 0.495), abs=0.02)


def test_time_blocked_in_a_sync_is_not_lost():
    assert looping(0.01, syncs=[SYNC_LINE]).findings == []


def test_a_sync_answers_only_for_what_the_queue_would_have_hidden():
    assert lost_to(looping(50, syncs=[SYNC_LINE]), "host_sync") == pytest.approx(99 * 0.019, abs=0.001)


def test_what_one_step_could_have_hidden_is_not_saved_up():
    rank = Queueing()
    for number in range(STEPS):
        rank.next_batch(rank.epoch, 1000 if number == 50 else 0.001)
        rank.queue_step(101)
        rank.sync()
    assert report_of(rank).devices[0].syncs.idle_s == pytest.approx(0.1, abs=0.001)


def test_a_sync_is_not_blamed_for_workers_that_cannot_keep_up():
    report = looping(5, syncs=[SYNC_LINE], workers=1)
    assert report.lost["input"] > 0.49
    assert lost_to(report, "host_sync") == 0


def test_a_blocking_copy_loses_only_its_own_time():
    report = looping(5, copy_ms=4)
    (finding,) = report.findings
    assert (finding.cause, finding.where.line) == ("transfer", COPY_LINE)
    assert finding.lost_s == pytest.approx(0.4, abs=0.001)
    assert report.ledger["transfer"] > 1.7
    assert "pin_memory=True, and .to(device, non_blocking=True)" in finding.fix
    assert report.devices[0].phases["transfer"] == pytest.approx(0.4, abs=0.001)


@pytest.mark.parametrize("cause", [None, "host_sync", "transfer"])
def test_on_the_simulated_device(recorded, device, cause):
    class Queues(Model):
        def forward(self, x):
            device.launch(0.06)
            return self.layers(x)

    model = Queues()
    with recorded() as run:
        for x in batches(8, collate_fn=lambda rows: time.sleep(0.02) or torch.stack(rows)):
            if cause == "transfer":
                device.copy(x.nbytes, 0.03)
            model(x).sum().backward()
            if cause == "host_sync":
                device.synchronize()
        device.synchronize()
    found = {finding.cause: finding.where.source for finding in run.summary.findings}
    lines = {"host_sync": "device.synchronize()", "transfer": "device.copy(x.nbytes, 0.03)"}
    assert found == ({cause: lines[cause]} if cause else {})
