import pytest
from integrations.running import finding, is_at, launchers, loaders_of, record

HELD_OUT = (2 + 3 * 3, 44)  # two batches of sanity validation, then three an epoch


@pytest.mark.parametrize(
    ("case", "updates", "loaders"),
    [
        ("lbfgs", 36, {"Reviews": (36, 144)}),
        ("accumulated", 9, {"Reviews": (36, 144)}),
        ("unsized", 36, {"Feed": (36, 144)}),
        ("combined", 36, {"Reviews": (36, 144), "Tweets": (36, 144)}),
    ],
)
def test_counts(case, updates, loaders):
    run = record("with_lightning.py", case)
    assert run.report.updates == run.own.updates == updates
    assert run.report.steps == 36 + run.own.held_out  # LBFGS calls training_step many times for one batch
    assert loaders_of(run.report) == {**loaders, "HeldOut": HELD_OUT}
    assert run.report.pulls == 36 * len(loaders) + run.own.held_out
    # Lightning runs the model inside optimizer.step().
    assert run.report.ledger.forward >= 0.005 * (run.own.batches + run.own.held_out)


def test_the_validation_step_before_an_update_is_not_training():
    run = record("with_lightning.py", "plain")
    assert (run.report.train_steps, run.report.eval_steps) == (run.own.batches, run.own.held_out)


def test_its_launcher_and_a_setting_reach_the_loaders_that_it_remakes():
    run = record("with_lightning.py", "ddp", settings=["Reviews:num_workers=1"])
    assert (run.report.ranks, run.report.updates) == (2, run.own.updates)
    assert launchers() == ["Lightning"] * 2
    loaders = [each for each in run.report.loaders if each.name == "Reviews"]
    assert [(each.rank, each.batches, len(each.workers)) for each in loaders] == [(0, 18, 1), (1, 18, 1)]
    assert is_at(loaders[0].created_at, "with_lightning.py", "the training loader")
    assert not run.report.hazards


def test_reloaded_loaders_get_a_fix_in_its_terms():
    run = record("with_lightning.py", "reloaded")
    assert "reload_dataloaders_every_n_epochs=0" in finding(run.report, "worker_startup").fix
