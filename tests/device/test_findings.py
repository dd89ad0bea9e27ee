"""`host_sync`, `transfer` and `launch_bound`, on recordings built by hand."""

import pytest
from support.recordings import Process, Rank, report_of

from unstall.store import tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Stage

STEPS = 100
SYNC_LINE, SECOND_SYNC_LINE, COPY_LINE = 30, 31, 20


class Queueing(Rank):
    """Its model takes the host 1 ms, and the device as long as it is told."""

    def __init__(self, workers=0):
        super().__init__()
        self.writer.note(facts.DeviceInfo("xpu"))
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


def looping(wait_ms, work_ms=20, syncs=(), copy_ms=0, workers=0, copy_line=COPY_LINE):
    rank = Queueing(workers)
    for _ in range(STEPS):
        rank.next_batch(rank.epoch, wait_ms, line=10)
        if copy_ms:
            rank.block(Activity.TRANSFER, tables.TRANSFERS, copy_line, copy_ms, nbytes=10**6)
        rank.queue_step(work_ms)
        for line in syncs:
            rank.sync(line)
    return report_of(rank)


def lost_to(report, cause):
    return sum(finding.lost_s for finding in report.findings + report.minor if finding.cause == cause)


class Sampled(Queueing):
    """Its queue is sampled every millisecond."""

    def phase(self, activity, host_ms, busy_share, sync_line=None, line=40):
        """The device keeps up with the host, and is busy in that share of the samples."""
        start = self.now
        self.event()
        for number in range(host_ms):
            self.add(tables.QUEUE_SAMPLES, time=start + number + 0.5, busy=number < busy_share * host_ms)
        if sync_line:
            self.add(tables.HIDDEN_SYNCS, start=start + 0.51, end=start + host_ms, stack=self.stack(sync_line))
        with self.inside(activity):
            self.spend(host_ms, sync_line or line, stage=Stage.TENSORS)
        self.event()


def sampled(*phases):
    rank = Sampled()
    for _ in range(STEPS):
        rank.next_batch(rank.epoch, 0.001)
        rank.begin_step()
        for phase in phases:
            rank.phase(*phase)
    return rank


@pytest.mark.parametrize("busy", [0.1, 0.5, 0.8])
def test_gaps_between_launches_are_lost_and_the_gain_ends_at_the_devices_own_time(busy):
    report = report_of(sampled((Activity.FORWARD, 10, busy), (Activity.BACKWARD, 10, busy, None, 41)))
    (finding,) = report.findings
    assert report.waiting_share == pytest.approx(1 - busy, abs=0.01)
    assert (finding.cause, finding.where.line, "fused" in finding.fix) == ("launch_bound", 40, False)
    assert finding.speedup == pytest.approx(1 / busy, rel=0.02)


def test_each_phase_has_its_own_share_and_fix():
    report = report_of(
        sampled((Activity.FORWARD, 5, 1), (Activity.BACKWARD, 5, 1), (Activity.UPDATE, 10, 0.2, None, 50))
    )
    (finding,) = report.findings
    assert (report.lost["forward"], report.lost["optimizer"]) == pytest.approx((0, 0.8), abs=0.01)
    assert (finding.where.line, "fused=True" in finding.fix, "larger batch" in finding.fix) == (50, True, False)


def test_work_in_the_loops_own_code_is_not_lost():
    rank = Sampled()
    for _ in range(STEPS):
        rank.next_batch(rank.epoch, 0.001)
        rank.queue_step(1)
        for number in range(10):
            rank.add(tables.QUEUE_SAMPLES, time=rank.now + number + 0.5, busy=True)
        rank.spend(10, line=60)
    report = report_of(rank)
    assert (report.waiting_share < 0.01, report.findings) == (True, [])


@pytest.mark.parametrize(("blocked_ms", "by_sync_s"), [(20, 1.0), (4, 0.4)])
def test_a_sync_inside_an_operator_answers_for_the_gaps_that_its_wait_would_have_covered(blocked_ms, by_sync_s):
    report = report_of(sampled((Activity.FORWARD, blocked_ms, 1, SYNC_LINE), (Activity.BACKWARD, 10, 0)))
    assert lost_to(report, "host_sync") == pytest.approx(by_sync_s, abs=0.02)
    assert lost_to(report, "launch_bound") == pytest.approx(1 - by_sync_s, abs=0.02)
    (site,) = report.devices[0].syncs.sites
    assert (site.where.line, site.count, site.host_s) == (SYNC_LINE, None, pytest.approx(blocked_ms / 10, rel=0.02))


def test_a_sync_at_a_steps_end_exposes_the_next_steps_launches():
    rank = Sampled()
    for _ in range(STEPS):
        rank.begin_step()
        rank.phase(Activity.FORWARD, 10, 0)
        rank.launch(30)
        rank.do(Activity.BACKWARD, 0.01)
        rank.sync()
    assert lost_to(report_of(rank), "host_sync") == pytest.approx(0.99, abs=0.02)


@pytest.mark.parametrize(("nvml", "said"), [(50, None), (95, "Another process"), (20, "between queued kernels")])
def test_the_figure_is_held_against_nvmls(nvml, said):
    rank, monitor = sampled((Activity.FORWARD, 30, 0.5), (Activity.BACKWARD, 30, 0.5)), Process(1)
    rank.writer.note(facts.DeviceInfo("cuda", 0, "H100", "a"))
    monitor.writer.note(facts.Machine(2, None, None, 1, None, 1e-8, None))
    monitor.writer.note(facts.Gpu(0, "GPU-a", "H100"))
    for time in range(1000, int(rank.now), 250):
        monitor.add(tables.GPUS, time=time, utilization=nvml)
    rank.others.append(monitor)
    notes = [note for note in report_of(rank).notes if "NVML" in note]
    assert [said in note for note in notes] == [True] * bool(said)


@pytest.mark.parametrize(
    ("frames", "advice"),
    [
        ([("transformers/trainer.py", "_run_epoch")], "logging_nan_inf_filter=False"),
        ([("transformers/trainer.py", "_maybe_log_save_evaluate")], "logging_steps"),
        ([("lightning/pytorch/core/module.py", "__to_tensor")], "self.log()"),
        ([("torch/amp/grad_scaler.py", "<genexpr>"), ("transformers/trainer.py", "_run_epoch")], "fused=True"),
    ],
)
def test_a_frameworks_sync_gets_that_frameworks_fix(frames, advice):
    stack = (*((f"/site-packages/{file}", function) for file, function in frames), ("train.py", "main"))
    assert advice in looping(5, syncs=[stack]).findings[0].fix


def test_trainers_blocking_copies_get_its_switch():
    stack = (("/site-packages/transformers/trainer.py", "_prepare_input"), ("train.py", "main"))
    assert 'accelerator_config={"non_blocking": True}' in looping(5, copy_ms=4, copy_line=stack).findings[0].fix


def test_a_copy_that_does_not_block_is_lost_while_it_holds_compute_up():
    rank = Queueing()
    for _ in range(STEPS):
        rank.next_batch(rank.epoch, 0.01)
        rank.event()
        rank.launch(10)
        rank.add(tables.TRANSFERS, start=rank.now, end=rank.now, stack=rank.stack(COPY_LINE), pinned=1, non_blocking=1)
        rank.do(Activity.TRANSFER, 0.01)
        rank.queue_step(20)
    (finding,) = report_of(rank).findings
    assert (finding.cause, finding.where.line, finding.lost_s) == ("transfer", COPY_LINE, pytest.approx(1, abs=0.01))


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
