import collections
import dataclasses
import errno
import multiprocessing
import os
import pickle
import shutil
import signal
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.data import ChainDataset, DataLoader

from unstall import UnstallError
from unstall.pipeline import DecodeCache, UncacheableSample
from unstall.pipeline.sample_codec import decode, encode

FORK = multiprocessing.get_context("fork")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Clip:
    name: str
    length: int


class Rows:
    def __init__(self, length=40, offset=0):
        self.length, self.offset, self.reads = length, offset, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return {"signal": torch.arange(100 + index) + self.offset, "label": index}


def assert_right(cache, offset=0):
    for index in range(len(cache)):
        sample = cache[index]
        assert sample["label"] == index
        assert torch.equal(sample["signal"], torch.arange(100 + index) + offset)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype
        assert torch.equal(found, expected)
    elif isinstance(expected, Image.Image):
        assert (found.mode, found.convert("RGBA")) == (expected.mode, expected.convert("RGBA"))
    else:
        assert repr(found) == repr(expected)


def every_kind():
    colours = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 9)
    paletted = Image.frombytes("P", (2, 1), b"\0\1")
    paletted.putpalette([255, 0, 0, 0, 255, 0])
    paletted.info["transparency"] = 1
    return [
        {"none": None, "flags": (True, False), 7: [-1, 2**70, 0.5, "naïve", b"\0"]},
        [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(1.5), np.array(["ab"]), np.zeros((0, 3))],
        (torch.arange(6).view(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16), torch.tensor([True])),
        {"input_ids": [1, 2, 3], "weights": [0.25, 0.5]},
        [colours, paletted],
    ]


@pytest.mark.parametrize("sample", [*every_kind(), Pair(Clip("a", 2), [Clip("b", 3)])])
def test_a_sample_comes_back_as_it_was(sample):
    assert_same(decode(encode(sample)), sample)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
ARRAYS = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))


@settings(max_examples=60, deadline=None, database=None, derandomize=True, suppress_health_check=["too_slow"])
@given(st.recursive(LEAVES | ARRAYS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
def test_any_nesting_comes_back_as_it_was(sample):
    assert_same(decode(encode(sample)), sample)


def test_a_cache_of_version_1_is_still_read(tmp_path):
    shutil.copytree(Path(__file__).parent / "data", tmp_path, dirs_exist_ok=True)
    cache = DecodeCache(every_kind(), tmp_path, key="every kind")
    assert_same([cache[index] for index in range(len(cache))], every_kind())
    assert cache.path.name.startswith("v1-")


def test_a_later_run_decodes_only_to_check(tmp_path):
    assert_right(DecodeCache(Rows(), tmp_path, key="a"))
    later = DecodeCache(Rows(), tmp_path, key="a")
    assert_right(pickle.loads(pickle.dumps(later)))
    assert_right(later)
    assert (later.dataset.reads, later.stats().cached, later.stats().disk_bytes) == (5, 40, later.path.stat().st_size)


def test_a_new_key_or_length_starts_afresh(tmp_path):
    assert_right(DecodeCache(Rows(), tmp_path, key="a"))
    assert_right(DecodeCache(Rows(offset=1), tmp_path, key="b"), offset=1)
    assert_right(DecodeCache(Rows(41, offset=2), tmp_path, key="a"), offset=2)


def test_changing_a_sample_in_place_does_not_reach_the_cache(tmp_path):
    cache = DecodeCache(Rows(), tmp_path, key="a", transform=lambda sample: sample["signal"].add_(1))
    assert [int(cache[-1][0]) for _ in range(3)] == [1, 1, 1]


def test_ranks_and_their_workers_fill_it_at_once_and_store_each_sample_once(tmp_path):
    def rank():
        cache = DecodeCache(Rows(200), tmp_path / "shared", key="a")
        assert len(list(DataLoader(cache, batch_size=None, shuffle=True, num_workers=2, collate_fn=len))) == 200

    ranks = [FORK.Process(target=rank) for _ in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    shared, alone = (DecodeCache(Rows(200), tmp_path / name, key="a") for name in ("shared", "alone"))
    assert_right(shared)
    assert_right(alone)
    assert [process.exitcode for process in ranks] == [0, 0]
    assert (shared.dataset.reads, shared.stats()) == (6, alone.stats())


def interrupt_a_write(number, ending, patch):
    """Writes alternate between records and their entries. This one gets half way."""
    write, writes = os.pwrite, iter(range(10**6))

    def pwrite(descriptor, content, offset):
        if next(writes) == number:
            write(descriptor, content[: len(content) // 2], offset)
            ending()
        return write(descriptor, content, offset)

    patch(os, "pwrite", pwrite)


@pytest.mark.parametrize("write", [10, 11])
def test_a_kill_inside_a_write_leaves_no_wrong_sample(tmp_path, write):
    def fill():
        interrupt_a_write(write, lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
        assert_right(DecodeCache(Rows(), tmp_path, key="a"))

    process = FORK.Process(target=fill)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert_right(DecodeCache(Rows(), tmp_path, key="a"))
    healed = DecodeCache(Rows(), tmp_path, key="a")
    assert_right(healed)
    assert healed.dataset.reads == 5


@pytest.mark.parametrize("write", [10, 11])
def test_a_full_disk_gives_one_warning_and_no_wrong_sample(tmp_path, monkeypatch, write):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt_a_write(write, full, monkeypatch.setattr)
    cache = DecodeCache(Rows(), tmp_path, key="a")
    with pytest.warns(UserWarning, match="No space left") as warned:
        assert_right(cache)
        assert_right(cache)
    assert len(warned) == 1
    assert_right(DecodeCache(Rows(), tmp_path, key="a"))


def test_the_last_of_the_disk_is_left_for_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=10**12, free=10**8))
    with pytest.warns(UserWarning, match="nearly full"):
        cache = DecodeCache(Rows(), tmp_path, key="a")
    assert_right(cache)
    assert cache.stats().disk_bytes == 0


@pytest.mark.parametrize("damage", ["cut", "flipped", "header"])
def test_a_damaged_file_gives_no_wrong_sample(tmp_path, damage):
    cache = DecodeCache(Rows(), tmp_path, key="a")
    assert_right(cache)
    path, content = cache.path, bytearray(cache.path.read_bytes())
    del cache
    if damage == "cut":
        del content[len(content) // 2 :]
    else:
        for at in range(0 if damage == "header" else 64, len(content), 97):
            content[at] ^= 0xFF
    path.write_bytes(content)
    for _ in range(2):
        assert_right(DecodeCache(Rows(), tmp_path, key="a"))


def test_deleting_it_during_a_run_is_safe(tmp_path):
    cache = DecodeCache(Rows(), tmp_path, key="a")
    cache[0]
    cache.path.unlink()
    successor = DecodeCache(Rows(), tmp_path, key="a")
    with pytest.warns(UserWarning, match="replaced"):
        assert_right(cache)
    assert_right(successor)


def test_the_size_limit_holds_and_only_idle_caches_make_way(tmp_path):
    in_use, idle = (DecodeCache(Rows(5), tmp_path, key=key) for key in ("in use", "idle"))
    assert_right(in_use)
    assert_right(idle)
    idle = idle.path
    cache = DecodeCache(Rows(), tmp_path, key="a", max_bytes=20_000)
    assert_right(cache)
    assert 0 < cache.stats().cached < 40
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_000
    assert (in_use.path.exists(), idle.exists()) == (True, False)


def test_a_random_sample_is_refused_with_advice_and_its_draws_are_not_kept(tmp_path):
    class Augmented(Rows):
        def __getitem__(self, index):
            return torch.rand(3) if index >= 3 else index

    with pytest.raises(UncacheableSample, match=r"Sample 3 of Augmented differs .* transform=augment"):
        list(DecodeCache(Augmented(), tmp_path, key="a"))
    assert DecodeCache(Augmented(), tmp_path, key="a").stats().cached == 0


def test_what_cannot_be_stored_is_named(tmp_path):
    with pytest.raises(UncacheableSample, match=r"sample\['meta'\]\[1\]: it is a builtins\.set"):
        DecodeCache([{"meta": [1, {2}]}], tmp_path, key="a")[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": ChainDataset([])}, "map-style"),
        ({"key": 1}, "key must be"),
        ({"max_bytes": -1}, "max_bytes"),
        ({"folder": f"{__file__}/below"}, "cannot make the folder"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, change, message):
    with pytest.raises(UnstallError, match=message):
        DecodeCache(**{"dataset": Rows(), "folder": tmp_path, "key": "a", **change})
