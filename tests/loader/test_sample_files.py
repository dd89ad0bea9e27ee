import time
from pathlib import Path

import pytest
import torch
from support.models import Model, train
from torch.utils.data import DataLoader

import unstall
from unstall.capture.loaders.sample_files import file_name


class Folder:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        time.sleep(0.5 if index == 41 else 0)
        return torch.ones(4)


class Shards(Folder):
    def __len__(self):
        return len(self.samples) * 100


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        (Folder([("/data/cat/1.jpg", 0)]), "1.jpg"),
        (Folder([Path("/data/a.flac")]), "a.flac"),
        (Folder(Folder(["https://host/a.png?signature=abc.de"])), "a.png"),
        (Folder(["Ann has the flu.Bob too"]), None),
        (Folder([]), None),
        (Shards(["0.tar"]), None),
        ([1], None),
    ],
)
def test_a_file_is_named_only_where_the_dataset_lists_one_for_each_sample(dataset, name):
    assert file_name(dataset, 0) == name


def test_the_finding_names_the_file_of_a_slow_sample(tmp_path):
    dataset = Folder([(f"/private/scan_{index}.jpg", 0) for index in range(200)])
    with unstall.record(tmp_path / "run") as run:
        train(DataLoader(dataset, batch_size=2, num_workers=2), Model(0.01))
    (found,) = (each for each in run.report().findings if each.cause == "slow_outliers")
    assert "41 (scan_41.jpg, " in " ".join(found.evidence)
