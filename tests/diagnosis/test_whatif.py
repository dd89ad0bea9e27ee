"""Each prediction is checked against the same job built under the new settings."""

from dataclasses import replace

import pytest
from support.cli import as_json, assert_one_sentence, unstall
from support.jobs import Loading, with_cpu_steal
from support.recordings import Rank, job_of, save

from unstall.diagnosis.whatif import Change
from unstall.results.prediction import predict
from unstall.results.report import make_report
from unstall.settings import parse_settings
from unstall.simulation import script
from unstall.store import tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity

SLOW_READS = Loading([60] * 100)
RARE_OUTLIERS = Loading(([1] * 39 + [200]) * 4)
SLOW_START = Loading([1] * 20, epochs=5, boot_ms=500)


def whatif(loading, *settings, **change):
    return predict(job_of(loading.build()), Change(parse_settings(settings), **change))


def speedup_of(loading, **changes):
    return job_of(loading.build()).loop_s / job_of(replace(loading, **changes).build()).loop_s


@pytest.mark.parametrize(
    ("loading", "setting", "changes"),
    [
        (SLOW_READS, "num_workers=4", {"workers": 4}),
        (SLOW_READS, "num_workers=16", {"workers": 16}),
        (SLOW_READS, "num_workers=0", {"workers": 0}),
        (SLOW_READS, "prefetch_factor=8", {"prefetch": 8}),
        (RARE_OUTLIERS, "prefetch_factor=16", {"prefetch": 16}),
        (RARE_OUTLIERS, "Rows:prefetch_factor=1", {"prefetch": 1}),
        (SLOW_START, "persistent_workers=True", {"persistent": True}),
        (replace(SLOW_START, persistent=True), "persistent_workers=False", {"persistent": False}),
    ],
)
def test_gains_and_losses_are_predicted(loading, setting, changes):
    prediction, truth = whatif(loading, setting), speedup_of(loading, **changes)
    assert prediction.speedup == pytest.approx(truth, rel=0.03)
    assert prediction.low < truth < prediction.high < 1.4 * prediction.low
    assert abs(prediction.replay_error) < 0.03


def test_out_of_order_delivery_hides_outliers_and_says_what_it_changes():
    prediction = whatif(RARE_OUTLIERS, "in_order=False")
    assert prediction.speedup > 1.25
    assert "order in which they finish" in prediction.notes[0]


def test_time_that_a_virtual_machines_host_took_is_named_and_widens_the_range():
    job, quiet = job_of(with_cpu_steal(SLOW_READS.build(), 0.2)), whatif(SLOW_READS, "num_workers=4")
    prediction = predict(job, Change(parse_settings(["num_workers=4"])))
    assert prediction.high / prediction.low > 1.3 * quiet.high / quiet.low
    assert any("host took 20%" in note for note in prediction.notes)
    assert any("took its cores away for 20%" in note for note in make_report(job).notes)


def test_without_workers_large_batches_are_not_unmapped_and_the_largest_still_need_fresh_pages():
    def predicted_step_ms(nbytes, unmapping_ms):
        batch = {"nbytes": nbytes, "collate": 40, "first": 0}
        loading = Loading([40] * 50, 5, on_cpu=True, batch=batch, settings={"default_collate": True})
        return whatif(replace(loading, after_next_ms=unmapping_ms), "num_workers=0").predicted_loop_s / 50 * 1000

    assert predicted_step_ms(8 << 20, 10) == pytest.approx(predicted_step_ms(8 << 20, 0), rel=0.05)
    assert predicted_step_ms(8 << 20, 0) < 15 < 30 < predicted_step_ms(64 << 20, 0)


def test_more_workers_than_cores_give_nothing_and_more_cores_do():
    loading = replace(SLOW_READS, on_cpu=True, cores=2)
    assert whatif(loading, "num_workers=8").speedup == pytest.approx(1, abs=0.03)
    assert whatif(loading, "num_workers=4", cores=4).speedup == pytest.approx(2, rel=0.05)


def test_workers_added_to_a_run_without_any_pay_for_their_hand_off():
    loading = Loading([0.1] * 500, step_ms=1, workers=0)
    assert whatif(loading, "num_workers=2").high < 1


def test_a_faster_device_meets_the_loader_and_free_loading_is_the_ceiling():
    loading = Loading([16] * 200)
    faster = whatif(loading, device_speed=2)
    assert faster.speedup == pytest.approx(speedup_of(loading, step_ms=5), rel=0.02)
    assert faster.loading_share < 0.02 < 0.3 < faster.predicted_loading_share
    assert whatif(SLOW_READS, free_loading=True).speedup == pytest.approx(3, rel=0.02)


def test_a_wait_behind_queued_work_gives_nothing_when_removed():
    rank = Rank()
    rank.loader()
    rank.writer.note(facts.DeviceInfo("xpu"))
    epoch, done = rank.iterate(), 0
    for seq in range(50):
        rank.add(tables.BATCHES, in_process=True, generation=epoch, seq=seq, start=rank.now, end=rank.now + 5)
        rank.next_batch(epoch, 5)
        rank.do(Activity.SYNC, max(0, done - rank.now))
        rank.begin_step()
        done = rank.now + 20
        rank.do(Activity.FORWARD, 1)
        rank.add(tables.DEVICE_PROGRESS, queued=rank.now, done=done)
    job = job_of(rank)
    assert predict(job, Change(free_loading=True)).speedup == pytest.approx(1, abs=0.02)
    assert predict(job, Change(device_speed=10)).speedup == pytest.approx(20 / 6, rel=0.05)


def test_a_long_run_is_replayed_from_samples_that_keep_its_rare_stalls(monkeypatch):
    monkeypatch.setattr(script, "MAX_CALLS", 1200)
    loading = Loading([1] * 1000, step_ms=2, epochs=4, boot_ms=2000)
    prediction = whatif(loading, "persistent_workers=True")
    assert abs(prediction.replay_error) < 0.03
    assert prediction.speedup == pytest.approx(speedup_of(loading, persistent=True), rel=0.15)


@pytest.mark.parametrize(
    ("loading", "setting", "reason"),
    [
        (Loading([60] * 3), "num_workers=4", "too short"),
        (replace(SLOW_READS, workers=1, settings={"iterable": True}), "num_workers=4", "repeat"),
        (SLOW_READS, "pin_memory=True", "does not model"),
        (replace(SLOW_READS, on_cpu=True, cores=1), "num_workers=4", "off the run itself"),
    ],
)
def test_what_cannot_be_predicted_is_declined(loading, setting, reason):
    prediction = whatif(loading, setting)
    assert (prediction.speedup, prediction.low, prediction.high) == (None, None, None)
    assert reason in prediction.declined


def test_persistence_cannot_help_a_loader_that_is_made_anew():
    prediction = whatif(replace(SLOW_START, settings={"persistent_workers": True}), "persistent_workers=True")
    assert prediction.speedup == pytest.approx(1)
    assert "made anew" in prediction.notes[0]


def test_the_command(tmp_path):
    save(tmp_path / "run", SLOW_READS.build())
    assert as_json("whatif", "run", "--set", "num_workers=4", cwd=tmp_path)["speedup"] == pytest.approx(2, rel=0.03)
    assert as_json("whatif", "run", "--set", "pin_memory=1", cwd=tmp_path)["speedup"] is None
    assert "no clear change" in unstall("whatif", "run", "--set", "prefetch_factor=4", cwd=tmp_path).stdout
    assert_one_sentence(unstall("whatif", "run", "--set", "Cats:num_workers=1", cwd=tmp_path), "Cats", "Rows")
    assert_one_sentence(unstall("whatif", "run", "--cores", "0", cwd=tmp_path), "number of cores")
