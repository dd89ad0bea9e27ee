import json

import pytest
from support.cli import as_json, assert_one_sentence, unstall, write_script
from torch.utils.data import DataLoader

SCRIPT = """
    import json, torch
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset

    class Unsharded(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    class Other(TensorDataset):
        pass

    loaders = [DataLoader(each) for each in (TensorDataset(torch.ones(4)), Other(torch.ones(4)), Unsharded())]
    print(json.dumps([(sum(1 for _ in range(2) for _ in loader), loader.num_workers) for loader in loaders]))
"""


def test_settings_reach_all_loaders_or_one_and_spare_an_unsharded_stream(tmp_path):
    script = write_script(tmp_path, SCRIPT)
    done = unstall("run", "--no-html", "--set", "num_workers=2", "--set", "Other:num_workers=1", script, cwd=tmp_path)
    assert json.loads(done.stdout) == [[8, 2], [8, 1], [8, 0]]
    assert done.stderr.count("Unsharded loader is left unchanged") == 1
    report = as_json("report", cwd=tmp_path)
    assert [loader["overrides"] for loader in report["loaders"]] == [{"num_workers": 2}, {"num_workers": 1}, {}]


def test_force_overrides_that_and_the_repeated_data_is_a_hazard(tmp_path):
    flags = ["--no-html", "--force", "--set", "Unsharded:num_workers=2"]
    done = unstall("run", *flags, write_script(tmp_path, SCRIPT), cwd=tmp_path)
    assert json.loads(done.stdout) == [[8, 0], [8, 0], [16, 2]]
    (hazard,) = as_json("report", cwd=tmp_path)["hazards"]
    assert (hazard["loader"], hazard["title"] in done.stderr) == ("Unsharded", True)


CHANGING = """
    import json, torch
    from torch.utils.data import DataLoader

    class Rows:
        epoch = step = 0

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.epoch + self.step

    class Ramp(Rows):
        pass

    def epochs_of(dataset):
        for epoch in range(3):
            vars(dataset)["epoch"] = epoch  # which reading the source does not tell
            yield epoch

    loader = DataLoader(Rows(), shuffle=True)
    seen = [[int(row) for row in loader] for _ in epochs_of(loader.dataset)]
    ramp, steps = DataLoader(Ramp(), shuffle=True), []
    for row in ramp:
        steps.append(int(row))
        ramp.dataset.step += 1
    in_order = DataLoader(range(3))
    list(in_order)
    print(json.dumps([seen, steps, [(each.num_workers, each.in_order) for each in (loader, ramp, in_order)]]))
"""


@pytest.mark.skipif(not hasattr(DataLoader([]), "in_order"), reason="This torch has no in_order.")
def test_each_loader_takes_only_the_settings_that_leave_its_data_as_it_is(tmp_path):
    flags = ["--set", "num_workers=1", "--set", "persistent_workers=True", "--set", "in_order=False"]
    done = unstall("run", "--no-html", *flags, write_script(tmp_path, CHANGING), cwd=tmp_path)
    assert json.loads(done.stdout) == [[[0] * 3, [1] * 3, [2] * 3], [0, 1, 2], [[1, False], [0, True], [1, True]]]
    assert any("Rows" in line and "persistent_workers=True" in line for line in done.stderr.splitlines())
    assert "Ramp.step" in done.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["num_worker=2"], "did you mean num_workers?"),
        (["num_workers=-1"], "whole number"),
        (["num_workers=1", "num_workers=2"], "contradict"),
        (["num_workers=0", "persistent_workers=True"], "needs workers"),
    ],
)
def test_bad_settings_are_refused_before_the_script_starts(tmp_path, settings, message):
    flags = [word for setting in settings for word in ("--set", setting)]
    assert_one_sentence(unstall("run", *flags, "--", "touch", "ran", cwd=tmp_path), message)
    assert not list(tmp_path.iterdir())
