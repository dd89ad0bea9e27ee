import subprocess

from integrations.running import MOSAIC_PYTHON, SOURCE, finding, loaders_of, record, report_of

EXAMPLE = SOURCE.parent / "examples" / "streaming" / "run.py"


def test_counts_and_a_setting():
    run = record("with_streaming.py", "4", launcher=[MOSAIC_PYTHON], settings=["reviews:num_workers=2"])
    assert run.report.updates == run.report.steps == run.report.pulls == run.own.updates
    assert loaders_of(run.report) == {"StreamingDataset(reviews)": (48, run.own.samples)}
    assert [each.batches for each in run.report.loaders[0].workers] == [24, 24]
    assert not run.report.hazards


def test_a_batch_size_that_differs_from_the_loaders():
    [hazard] = record("with_streaming.py", "16", launcher=[MOSAIC_PYTHON]).report.hazards
    assert (hazard.cause, hazard.loader) == ("batch_size_mismatch", "StreamingDataset(reviews)")
    assert "batch_size=4" in hazard.fix


def test_the_gap_between_epochs_is_named_and_its_fix_removes_it(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SOURCE))
    subprocess.run([MOSAIC_PYTHON, EXAMPLE, "--out", "runs"], check=True)
    before, after = report_of("runs/before"), report_of("runs/after")
    gap = finding(before, "epoch_refill")
    assert (before.ranks, len(loaders_of(before)), gap.loader) == (2, 3, "StreamingDataset(web)")
    assert "Raise cache_limit above 12" in gap.fix
    assert "in place of the 3 loaders" in gap.fix

    def later_first_batches_s(report):
        web = [each for each in report.loaders if each.name == gap.loader]
        return sum(epoch.boundary.first_batch_s for each in web for epoch in each.epochs[1:])

    assert later_first_batches_s(after) < later_first_batches_s(before) / 3
    assert "epoch_refill" not in [each.cause for each in after.findings]
