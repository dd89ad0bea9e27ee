import itertools
import json
import sys
import wave

import pytest
import torch
from support.cli import assert_one_sentence, unstall, write_script
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from unstall import UnstallError
from unstall.experiments.bench import audio, driver, resources
from unstall.experiments.bench.modes import Bench, open_mode
from unstall.experiments.bench.results import AudioSettings, Request
from unstall.experiments.bench.source import Source
from unstall.experiments.bench.task import measure_modes
from unstall.experiments.harness.takeover import Taken
from unstall.experiments.harness.target import Target
from unstall.report.documents.bench import bench_document
from unstall.report.renderers.terminal import to_text


@pytest.fixture
def bench(monkeypatch):
    """Measures in this process, and returns the modes by name."""

    def run(loader, modes, factory=None, **settings):
        def run_task(_target, task, *_, **__):
            found = measure_modes(Taken(loader, "Rows", 0, [], factory), task.arguments, lambda _: None)
            return json.loads(json.dumps(found))

        monkeypatch.setattr(driver, "run_task", run_task)
        run.result = driver.run_bench(Target(), Request((0.1,), 1, 1, modes=tuple(modes.split()), **settings))
        run.text = " ".join(to_text(bench_document(run.result)).split())
        return {mode.name: mode for mode in run.result.modes}

    monkeypatch.setattr(resources, "release_memory", lambda: None)
    return run


class Rows:
    def __init__(self, make=torch.tensor):
        self.make = make

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 12, worker.num_workers) if worker and self.shards else range(12))


def test_the_built_in_workload_runs_every_mode(tmp_path):
    words = "bench --json --skip-ray --step-ms 1,2 --samples 10 --batch-size 4 --frames 20 --features 8 --warmup 1"
    done = unstall(*words.split(), "--folder", tmp_path, cwd=tmp_path)
    found = json.loads(done.stdout)
    names = {"eager", "lazy", "prefetch2", "prefetch4", "cached_first", "cached_later", "workers2", "workers4"}
    assert names <= {mode["name"] for mode in found["modes"]}
    for mode in found["modes"]:
        assert (mode["same_data"], mode["samples"], mode["batches"]) == (True, 20, 6)
        assert mode["samples_per_s"] == pytest.approx(20 / mode["wall_s"])
        assert 0 < mode["utilization"] <= 1
        assert (mode["disk_bytes"] > 10 * 20 * 8 * 4) == mode["name"].startswith("cached")
    assert [(step["step_ms"], step["budget"]["budget_ms"]) for step in found["sweep"]] == [(1, 1), (2, 2)]
    assert (found["schema"], done.stderr, list(tmp_path.iterdir())) == (1, "", [])


def test_a_tone_lights_its_own_mel_band(tmp_path):
    time = torch.arange(audio.RATE // 10) / audio.RATE
    loudest = []
    for hertz in (300, 1000, 3000):
        with wave.open(path := str(tmp_path / "tone.wav"), "wb") as file:
            file.setparams((1, 2, audio.RATE, 0, "NONE", ""))
            file.writeframes((torch.sin(2 * torch.pi * hertz * time) * 9000).short().numpy().tobytes())
        loudest.append(int(audio.AudioClips([path], 40)[0][0].mean(0).argmax()))
    assert loudest == [5, 13, 26]


@pytest.mark.parametrize(
    ("mode", "decoded"), [("eager", [0, 0]), ("cached_later", [4, 0]), ("cached_first", [10, 10]), ("lazy", [10, 10])]
)
def test_which_modes_decode_on_the_clock(tmp_path, mode, decoded):
    seen = set()
    source = Source(Taken(DataLoader(Rows(seen.add), batch_size=2, collate_fn=list), "Rows", 0, []), limit=50)
    with open_mode(mode, Bench(source, tmp_path, 0)) as pipeline:
        for expected in decoded:  # A cache checks its first four hits.
            pipeline.before_epoch()
            seen.clear()
            assert (len(list(pipeline.batches)), len(seen)) == (5, expected)


def test_a_mode_that_gives_other_data_is_named_and_never_recommended(bench):
    modes = bench(DataLoader(Rows(lambda index: index + bool(get_worker_info()))), "workers1")
    assert modes["workers1"].same_data is False
    assert "workers1 gave other data" in bench.text
    assert bench.result.advice[0].mode is None


def test_random_samples_rule_out_the_cache_and_eager(bench):
    modes = bench(DataLoader(Rows(lambda index: (index, torch.rand(2)))), "eager cached_later")
    assert modes["cached_later"].status == "skipped"
    assert "transform=augment" in modes["cached_later"].reason
    assert modes["eager"].same_data is None
    assert bench.result.advice[0].mode is None


@pytest.mark.parametrize("shards", [True, False])
def test_an_iterable_dataset_runs_what_it_can(bench, shards):
    modes = bench(DataLoader(Stream(shards), batch_size=2), "eager prefetch2 cached_first workers2 ray")
    assert [mode.same_data for mode in modes.values()] == [True, True, None, shards, None]
    assert all("iterable dataset" in modes[name].reason for name in ("cached_first", "ray"))


def test_an_endless_generator_is_cut(bench):
    def factory():
        return ([number] * 3 for number in itertools.count())

    modes = bench(factory(), "lazy prefetch2 workers2", factory, batches=4)
    assert [mode.timings[0].samples for mode in modes.values() if mode.timings] == [12, 12]
    assert "Epochs were cut" in bench.text


def test_modes_that_fail_or_cannot_apply_give_their_reasons_and_the_rest_go_on(bench, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 10)
    monkeypatch.setitem(sys.modules, "ray.data", None)
    rows = Rows(lambda index: {}["[red]planted"] if get_worker_info() else index)
    modes = bench(DataLoader(rows, batch_size=2), "eager workers1 ray lazy")
    assert [mode.status for mode in modes.values()] == ["skipped", "failed", "ok", "skipped"]
    assert all(part in bench.text for part in ("Too big for memory", "KeyError: '[red]planted'", "unstall[ray]"))


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (AudioSettings(), Request(step_ms=(float("nan"),)), "--step-ms must be"),
        (AudioSettings(batch_size=0), Request(), "--batch-size must be"),
        (AudioSettings(), Request(modes=("fast",)), "no mode fast"),
        (AudioSettings(), Request(folder=f"{__file__}/below"), "Cannot write in"),
    ],
)
def test_a_bad_request_is_explained(target, settings, message):
    with pytest.raises(UnstallError, match=message):
        driver.run_bench(target, settings)


def test_a_mode_that_kills_the_process_does_not_take_the_others_with_it(tmp_path):
    source = """
        import os, threading

        class Batches:
            def __iter__(self):
                if threading.current_thread() is not threading.main_thread():
                    os.kill(os.getpid(), 9)
                return iter([[1], [2]])
    """
    target = Target(factory=f"{write_script(tmp_path, source, 'data.py')}:Batches")
    modes = driver.run_bench(target, Request((1,), modes=("eager", "prefetch2", "lazy"))).modes
    assert [(mode.name, mode.status) for mode in modes] == [("eager", "ok"), ("prefetch2", "failed"), ("lazy", "ok")]
    assert "signal 9" in modes[1].reason


def test_a_bad_flag_is_one_sentence(tmp_path):
    assert_one_sentence(unstall("bench", "--step-ms", "fast", cwd=tmp_path), "--step-ms", "'fast'")
