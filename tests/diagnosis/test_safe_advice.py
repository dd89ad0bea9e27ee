"""A setting that would change the data is not advised, predicted, drawn or tried; the edit that allows it is named."""

import pytest
from support.jobs import Loading
from support.recordings import job_of, report_of

from unstall.diagnosis.whatif import Change
from unstall.experiments.harness.shortlist import Shortlist
from unstall.experiments.tune.task import batch_ms
from unstall.report.charts.workers import worker_curve
from unstall.results.prediction import predict
from unstall.results.report import make_report
from unstall.settings import parse_settings
from unstall.simulation.model import Replay
from unstall.store import notes

NO_WORKERS = {"batch_ms": [30] * 20, "workers": 0, "epochs": 3}
RESTARTING = {"batch_ms": [1] * 20, "epochs": 5, "boot_ms": 500}
OUTLIERS = [3000 if number % 100 == 50 else 1 for number in range(400)]


def job_with(loading, **facts):
    return job_of(Loading(**loading, settings={"is_inspected": True, **facts}).build())


@pytest.mark.parametrize(
    ("loading", "cause", "setting", "fact", "edit"),
    [
        (NO_WORKERS, "no_workers", "num_workers=2", "own_generator", "Seed that generator"),
        (NO_WORKERS, "no_workers", "num_workers=1", "own_state", "Derive that state"),
        (NO_WORKERS, "no_workers", "num_workers=1", "uses_device", "Make batches on the CPU"),
        (NO_WORKERS, "no_workers", "num_workers=1", "changed_in_steps", "shared memory"),
        (RESTARTING, "worker_startup", "persistent_workers=True", "changed_in_epochs", "shared memory"),
    ],
)
def test_the_cause_is_still_found_and_its_fix_is_the_edit(loading, cause, setting, fact, edit):
    plain, job = job_with(loading), job_with(loading, **{fact: "Rows.it"})
    usual, found = (make_report(each).findings[0] for each in (plain, job))
    assert (usual.cause, bool(usual.settings)) == (cause, True)
    assert (found.cause, found.settings, found.speedup) == (cause, [], None)
    assert found.lost_s == pytest.approx(usual.lost_s)
    assert edit in found.fix
    assert "Rows.it" in found.fix
    change = Change(parse_settings([setting]))
    assert predict(plain, change).speedup > 1.2
    assert edit in predict(job, change).declined


def test_a_dataset_that_changes_between_epochs_gets_workers_that_start_anew():
    (setting,) = make_report(job_with(NO_WORKERS, changed_in_epochs="Rows.epoch")).findings[0].settings
    assert setting.startswith("num_workers=")


def test_a_loader_that_is_made_anew_for_other_data_is_not_to_be_made_once():
    job = job_with(RESTARTING, persistent_workers=True, is_rebuilt=True, changed_in_epochs="Rows.files")
    assert "Rows.files" in make_report(job).findings[0].fix


def test_an_older_run_is_judged_by_what_it_holds():
    def first(**facts):
        return report_of(Loading(**RESTARTING, settings=facts).build()).findings[0]

    assert first(dataset_has_set_epoch=True).settings == []
    assert first().settings == ["persistent_workers=True"]
    assert "does not show whether the dataset allows" in first().side_effects[-1]


@pytest.mark.parametrize("shuffles", [True, False])
def test_only_a_shuffled_loader_is_advised_to_give_up_its_order(shuffles):
    found = make_report(job_with({"batch_ms": OUTLIERS, "workers": 4}, shuffles=shuffles)).findings[0]
    assert (found.cause, "in_order=False" in found.settings) == ("slow_outliers", shuffles)


def test_the_curve_leaves_out_no_workers_if_that_skips_worker_init_fn():
    job = job_with(RESTARTING, has_worker_init=True)
    (chart,) = worker_curve(job, make_report(job)).charts
    assert "0 workers" not in repr(chart)
    assert "worker_init_fn would never run" in chart.caption


def test_tune_tries_only_what_is_safe():
    job = job_with({"batch_ms": [60] * 40, "boot_ms": 500}, changed_in_epochs="Rows.set_epoch()")
    replay = Replay(job.lead)
    shortlist = Shortlist(replay, 0, lambda setup: batch_ms(replay, 40, setup))
    tried = [each.setup for each in shortlist.worth_measuring(keep_order=False)]
    assert {(setup.workers > 2, setup.keeps_workers, setup.in_order) for setup in tried} == {(True, False, True)}
    assert "Rows.set_epoch()" in shortlist.notes[0]


@pytest.mark.parametrize(("groups", "ranks"), [([0, 1], []), ([0, 1, 0, 1], [[0, 2]]), ([0, 0], [[0, 1]])])
def test_data_is_compared_within_a_data_parallel_group(groups, ranks):
    built = []
    for rank, group in enumerate(groups):
        loading = Loading([1] * 20, rank=(rank, len(groups)), fingerprint=lambda worker, seq: 100 * worker + seq + 1)
        built.append(loading.build(100 * (rank + 1)))
        built[-1].writer.note(notes.DataParallelGroup(group))
    assert [hazard.ranks for hazard in report_of(*built).hazards] == ranks
