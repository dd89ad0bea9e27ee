"""A cache gives what its dataset would give now."""

import io
import multiprocessing
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import Subset

from unstall.pipeline import DecodeCache

pytestmark = pytest.mark.filterwarnings("ignore:.*DecodeCache")
LENGTH = 120
OFFSET = 0


class Made:
    def __init__(self, make, length=LENGTH):
        self.make, self.length, self.epoch, self.reads = make, length, 0, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.make(self, index)


def read_all(dataset):
    return [dataset[index] for index in range(len(dataset))]


def assert_follows(dataset, folder):
    assert read_all(DecodeCache(dataset, folder, key="a")) == read_all(dataset)


def only_once(value):
    return lambda _, index: value if index == 77 else index


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Subset(range(200), [*range(99), 150]), Subset(range(200), [*range(99), 151])),
        (Subset(range(200), np.array([*range(99), 150])), Subset(range(200), np.array([*range(99), 151]))),
        (Made(only_once(1)), Made(only_once(2))),
        (Made(lambda _, index: index * (index != 77)), Made(lambda _, index: index * (index != 78))),
    ],
)
def test_another_fold_argument_or_code_that_changes_one_sample(tmp_path, first, second):
    assert_follows(first, tmp_path)
    assert_follows(second, tmp_path)


def test_a_global_that_changes_one_sample(tmp_path, monkeypatch):
    data = Made(lambda _, index: OFFSET * (index == 77))
    cache = DecodeCache(data, tmp_path, key="a")
    read_all(cache)
    monkeypatch.setitem(globals(), "OFFSET", 5)
    assert read_all(cache) == read_all(data)
    assert_follows(data, tmp_path)


def files(folder, read):
    folder.mkdir()
    for index in range(LENGTH):
        (folder / f"{index}.txt").write_text(str(index))
    return Made(lambda _, index: read(folder / f"{index}.txt"))


def test_one_file_that_changes_while_it_is_open(tmp_path):
    cache = DecodeCache(files(tmp_path / "data", Path.read_text), tmp_path, key="a")
    read_all(cache)
    (tmp_path / "data/77.txt").write_text("new")
    assert read_all(cache)[76:79] == ["76", "new", "78"]


def test_one_file_that_python_does_not_open(tmp_path):
    data = files(tmp_path / "data", os.path.getsize)
    assert_follows(data, tmp_path)
    (tmp_path / "data/77.txt").write_text("longer")
    assert_follows(data, tmp_path)


def test_a_change_that_cannot_be_seen_is_caught_by_checking_hits(tmp_path, monkeypatch):
    cache = DecodeCache(Made(lambda _, index: index + getattr(os, "planted", 0)), tmp_path, key="a", check_every=4)
    read_all(cache), read_all(cache)
    monkeypatch.setattr(os, "planted", 1, raising=False)
    with pytest.warns(UserWarning, match="no longer agrees"):
        assert read_all(cache)[16:] == list(range(17, LENGTH + 1))


def test_another_process_finds_the_same_cache(tmp_path):
    script = f"""
from unstall.pipeline import DecodeCache
class Logged:
    kinds = {{"cat", "dog", "owl"}}
    def __len__(self): return 100
    def __getitem__(self, index):
        with open({str(tmp_path / "log")!r}, "a") as log: log.write("x")
        return index in {{"a", "b"}} or len(self.kinds)
cache = DecodeCache(Logged(), {str(tmp_path)!r}, key="a")
print(cache.stats().cached, len(list(cache)))
"""
    printed = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert printed == ["0 100\n", "100 100\n"]


def own(generator, draw):
    return lambda: draw(generator)


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        np.random.rand,
        lambda: torch.rand(1).item(),
        own(random.Random(0), lambda generator: generator.uniform(0, 1)),
        np.random.default_rng(0).random,
        own(np.random.RandomState(0), lambda generator: generator.rand()),
        own(torch.Generator(), lambda generator: torch.rand(1, generator=generator).item()),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: random.Random(torch.initial_seed()).random(),
    ],
)
def test_a_sample_that_draws_is_not_stored_even_if_the_draw_changed_nothing(tmp_path, draw):
    cache = DecodeCache(Made(lambda _, index: index == 77 and draw() > 2), tmp_path, key="a")
    with pytest.warns(UserWarning, match="random generator"):
        read_all(cache)
    assert cache.stats().cached == LENGTH - 1


def test_a_generator_that_is_seeded_by_the_index_is_no_obstacle(tmp_path):
    def make(_, index):
        return random.Random(index).random(), torch.rand(1, generator=torch.Generator().manual_seed(index)).item()

    assert_follows(Made(make), tmp_path)
    assert DecodeCache(Made(make), tmp_path, key="a").stats().cached == LENGTH


def rare_by_epoch(data, index):
    return np.random.default_rng([int(getattr(data.epoch, "value", data.epoch)), index]).random() < 0.02


@pytest.mark.parametrize("kind", ["attribute", "shared value", "tensor", "pickled"])
def test_rare_augmentation_that_is_seeded_by_epoch(tmp_path, kind):
    data = Made(rare_by_epoch)
    data.epoch = {"shared value": multiprocessing.Value("i", 0), "tensor": torch.zeros(())}.get(kind, 0)
    cache = DecodeCache(data, tmp_path, key="a")
    for _ in range(3):
        assert read_all(pickle.loads(pickle.dumps(cache)) if kind == "pickled" else cache) == read_all(data)
        if kind == "shared value":
            data.epoch.value += 1
        else:
            data.epoch += 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "GIF", "WEBP"])
def test_an_image_keeps_what_it_carries(tmp_path, kind):
    exif, content = Image.Exif(), io.BytesIO()
    exif[0x0112], exif[0x010F] = 6, "maker"
    Image.radial_gradient("L").resize((6, 4)).save(content, kind, exif=exif, dpi=(72, 72))
    data = Made(lambda _, index: Image.open(io.BytesIO(content.getvalue())), 10)
    cache, expected = DecodeCache(data, tmp_path, key="a"), data[0]
    expected.load()
    for image in read_all(cache) + read_all(cache):
        assert (image.format, image.info, image.getpalette()) == (kind, expected.info, expected.getpalette())
        assert {**image.getexif(), 273: 0} == {**expected.getexif(), 273: 0}  # Where a TIFF has its pixels.
        assert ImageOps.exif_transpose(image).tobytes() == ImageOps.exif_transpose(expected).tobytes()
    assert cache.stats().cached == 10


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "zeroed"])
def test_damage_while_it_is_open(tmp_path, damage):
    data = Made(lambda _, index: bytes([index]) * 5000)
    cache = DecodeCache(data, tmp_path, key="a")
    read_all(cache), read_all(cache)
    size = cache.path.stat().st_size
    with open(cache.path, "r+b") as file:
        if damage in ("emptied", "cut"):
            file.truncate(0 if damage == "emptied" else size // 2)
        else:
            for at in range(100, size, 4001):
                file.seek(at)
                file.write(b"\xff" if damage == "flipped" else bytes(100))
    assert read_all(cache) == read_all(cache) == read_all(data)
    assert cache.stats().samples == LENGTH


@pytest.fixture
def version_1(tmp_path):
    """It holds `Made(square)` under the key "a"."""
    return Path(shutil.copytree(Path(__file__).parent / "data", tmp_path / "cache"))


def square(_, index):
    return index * index


def test_a_cache_of_version_1_is_used_by_its_dataset_alone(version_1):
    assert_follows(Made(lambda _, index: -index), version_1)
    for most_reads in (30, 10):
        cache = DecodeCache(Made(square), version_1, key="a")
        assert read_all(cache) == [index * index for index in range(LENGTH)]
        assert cache.path.name.startswith("v1-")
        assert cache.dataset.reads < most_reads
    assert_follows(Made(lambda _, index: index * index + (index == 77)), version_1)


def test_a_cache_of_version_1_that_is_older_than_a_file_is_not_used(version_1, tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("0")
    for path in version_1.iterdir():
        os.utime(path, (0, 0))
    assert_follows(Made(lambda _, index: int(labels.read_text()) if index == 77 else index * index), version_1)
