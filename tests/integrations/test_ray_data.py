from integrations.running import finding, is_at, loaders_of, record


def test_iter_torch_batches_is_a_loader_that_takes_no_setting():
    run = record("with_ray_data.py", settings=["num_workers=2"])
    assert run.report.updates == run.report.steps == run.report.pulls == run.own.updates
    assert loaders_of(run.report) == {"RayData": (24, 96)}
    assert is_at(run.report.loaders[0].created_at, "with_ray_data.py", "# the loader")
    assert any("was applied to no loader" in note for note in run.report.notes)
    assert "prefetch_batches=4" in finding(run.report, "sample_io").fix
