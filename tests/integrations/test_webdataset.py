from integrations.running import loaders_of, record


def test_counts_and_a_setting():
    run = record("with_webdataset.py", "plain", settings=["num_workers=4"])
    assert run.report.updates == run.report.steps == run.report.pulls == run.own.updates
    assert loaders_of(run.report) == {"WebDataset": (48, 192)}
    assert [each.batches for each in run.report.loaders[0].workers] == [12] * 4
    assert not run.report.hazards


def test_steps_follow_the_batches_that_are_cut_after_the_loader():
    run = record("with_webdataset.py", "rebatched", settings=["num_workers=5"])
    assert "fails in a worker that gets no shard" in run.said
    assert run.report.updates == run.report.steps == run.own.updates == 48
    assert loaders_of(run.report) == {"WebDataset": (16, 192)}


def test_a_pipeline_that_does_not_split_by_worker():
    run = record("with_webdataset.py", "unsplit", settings=["num_workers=3"])
    assert "more workers could repeat data" in run.said
    [hazard] = run.report.hazards
    assert (hazard.cause, "split_by_worker" in hazard.fix) == ("duplicate_data", True)
