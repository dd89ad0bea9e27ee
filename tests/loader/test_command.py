import io
import json
import os
import random

import numpy
import pynvml
import pytest
import torch
from support.cli import assert_one_sentence, line_of, unstall, write_script

from unstall import UnstallError
from unstall.capture.options import Options
from unstall.experiments.harness.target import Target
from unstall.experiments.loader.driver import profile_loader
from unstall.experiments.loader.messages import LoopBatch, Request
from unstall.experiments.loader.profile import _times
from unstall.report.documents.loader import profile_document
from unstall.report.renderers.terminal import progress_bar, to_text

CHAIN = """
    import random, sys, time
    import torch, unstall
    from torch.utils.data import DataLoader, Dataset, IterableDataset

    def resample(clip):
        return clip

    class Clips(Dataset):
        def __len__(self):
            return 1000
        def __getitem__(self, index):
            draw = random.Random(index).random
            flac = draw() < 0.5
            web = flac if draw() < 0.8 else not flac
            unstall.tag(flac=flac, web=web)
            time.sleep(0.01 + 0.02 * flac)  # decode
            return self.transforms[0](index)

    class Packer(IterableDataset):
        def __iter__(self):
            for clips in inner:
                yield {"input_ids": torch.ones(10), "attention_mask": torch.arange(10) < 6, "clips": clips}

    def describe(batch):
        return {"tags": ["packed"], "bytes": 100}

    clips = Clips()
    clips.transforms = [resample]
    inner = DataLoader(clips, batch_size=2)  # inner
    outer = DataLoader(Packer(), batch_size=2)
    model = torch.nn.Linear(1, 1)
    with torch.no_grad():
        for batch in DataLoader(range(8)):
            model(torch.ones(1))
    for batch in outer:
        print(sys.argv[1])
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return write_script(tmp_path_factory.mktemp("chain"), CHAIN)


@pytest.fixture(scope="module")
def chain(script):
    words = "loader --json --batches 40 --warmup 2 --set Clips:num_workers=2 --describe describe train.py trained"
    done = unstall(*words.split(), cwd=script.parent)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_a_script_is_profiled_and_leaves_nothing_behind(chain, script):
    assert (chain["batches"], chain["warmup_batches"], chain["ended_early"]) == (40, 2, False)
    assert (chain["utilization"], chain["findings"], chain["notes"]) == (None, None, [])
    assert chain["batch_ms"]["min"] <= chain["batch_ms"]["p50"] <= chain["batch_ms"]["p99"] <= chain["batch_ms"]["max"]
    assert os.listdir(script.parent) == ["train.py"]


def test_rates_count_what_the_measured_batches_hold(chain):
    rates = [chain[f"{name}_per_s"] * chain["wall_s"] for name in ("batches", "samples", "tokens", "bytes")]
    assert rates == pytest.approx([40, 80, 480, 4000])
    assert (chain["padding_share"], chain["tokens_per_batch"]["p50"], chain["sequence_length"]["max"]) == (0.4, 12, 6)


def test_each_level_of_a_chain_is_reported(chain, script):
    outer, inner = chain["levels"]
    assert [(each["name"], each["batches"]) for each in (outer, inner)] == [("Packer", 40), ("Clips", 80)]
    assert (inner["settings"]["num_workers"], inner["overrides"]) == (2, {"num_workers": 2})
    assert inner["created_at"]["line"] == line_of(script, "# inner")
    assert inner["lines"][0]["where"]["line"] == line_of(script, "# decode")
    assert outer["own_ms"] < outer["make_ms"]["mean"] / 2
    assert [[cost["name"] for cost in each["transforms"]] for each in (outer, inner)] == [[], ["resample"]]
    assert [(tag["name"], tag["batches"]) for tag in outer["tags"]] == [("packed", 40)]


def test_tag_costs_planted_in_workers_are_recovered(chain):
    flac, web = chain["levels"][1]["tags"]
    assert (flac["name"], flac["own_ms"]) == ("flac", pytest.approx(20, rel=0.15))
    assert abs(web["own_ms"]) < 3


FACTORIES = """
    import random, time
    import numpy, torch
    from torch.utils.data import DataLoader, Subset

    class Rows:
        def __len__(self):
            return 60
        def __getitem__(self, index):
            time.sleep(0.4 if index == 41 else 0.01)  # read
            return index

    def short():
        return DataLoader(Subset(Rows(), range(60)), batch_size=2)

    def failing():
        built = random.random(), numpy.random.rand(), torch.rand(()).item()
        yield from ([1, 2, 3] for _ in range(3))
        raise KeyError(f"[red]{built}")
"""


def text_of(profile):
    return " ".join(to_text(profile_document(profile)).split())


@pytest.fixture
def gpu(monkeypatch):
    answers = {
        "Init": None,
        "DeviceGetCount": 1,
        "DeviceGetHandleByIndex": 0,
        "DeviceGetMaxMigDeviceCount": 0,
        "DeviceGetUUID": "GPU-a",
        "DeviceGetName": "Stand-in",
        "DeviceGetUtilizationRates": pynvml.c_nvmlUtilization_t(gpu=80),
        "DeviceGetMemoryInfo": pynvml.c_nvmlMemory_t(used=5000),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)


def test_a_short_loader_under_a_step_gives_utilisation_findings_outliers_and_the_gpu(tmp_path, gpu):
    path = write_script(tmp_path, FACTORIES, "data.py")
    progress = []
    target, request = Target(factory=f"{path}:short"), Request(step_ms=5)
    profile = profile_loader(target, request, Options(""), lambda *counts: progress.append(counts))
    assert (profile.batches, profile.ended_early, progress[0]) == (25, True, (0, 105))
    assert profile.utilization == pytest.approx(5 / (5 + profile.batch_ms.mean), rel=0.02)
    assert profile.findings[0].where.line == line_of(path, "# read")
    assert profile.outliers.slowest[0].samples == [40, 41]
    text = text_of(profile)
    assert "ended early, after 30 batches, so 25 of 100 were measured" in text
    assert all(part in text for part in ("utilisation", "it holds samples 40, 41", "Fix:", "batch_size=2"))
    assert "Stand-in while loading" in text
    assert all(each.utilization.max == 0.8 for each in profile.gpus if each.samples)


def test_a_trace_covers_the_loader_and_is_taken_before_the_measured_batches(tmp_path):
    script = """
        import torch
        model = torch.nn.Linear(1, 1)
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(torch.ones(20, 1)):
                model(batch)
        next(iter(torch.utils.data.DataLoader(torch.ones(100, 4), 2, collate_fn=lambda rows: rows[0].cumsum(0))))
    """
    write_script(tmp_path, script)
    done = unstall("loader", "--trace", "--batches", 5, "--warmup", 0, "--json", "train.py", cwd=tmp_path)
    found = json.loads(done.stdout)
    trace = found["report"]["trace"]
    operators = {each["name"] for each in trace["operators"]}
    assert (found["batches"], found["warmup_batches"], trace["steps"]) == (5, 10, 5)
    assert ("aten::cumsum" in operators, "aten::addmm" in operators) == (True, False)
    assert (tmp_path / found["run"] / trace["files"][0]).exists()


def test_an_error_keeps_what_was_measured_and_the_seed_reaches_every_generator(tmp_path):
    write_script(tmp_path, FACTORIES, "data.py")
    done = unstall("loader", "--seed", 7, "--out", "kept", "data:failing", cwd=tmp_path)
    torch_draw = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    draws = random.Random(7).random(), numpy.random.RandomState(7).rand(), torch_draw
    text = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert f"failed after 3 batches: KeyError: '[red]{draws}'" in text
    assert all(part in text for part in ("2 batches in", "seed 7", "The recording is in kept"))
    assert "No finding" not in text
    assert "in failing" in done.stderr
    assert json.loads(unstall("report", "--json", "kept", cwd=tmp_path).stdout)["pulls"] == 3


@pytest.mark.parametrize(("works_meanwhile", "wait", "wall"), [(False, 8, 24), (True, 10, 30)])
def test_our_own_time_is_taken_out_only_if_the_loader_stood_still(works_meanwhile, wait, wall):
    times = _times([LoopBatch(0, 10, 2, 15), LoopBatch(15, 25, 2, 30)], 4, works_meanwhile)
    assert (times.waits.tolist(), times.wall, times.busy, times.overhead) == ([wait, wait], wall, 8, 6)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_bar_is_for_terminals(is_terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    file = io.StringIO()
    file.isatty = lambda: is_terminal
    with progress_bar(file) as advance:
        advance(30, 105)
    assert "30/105" in file.getvalue() if is_terminal else not file.getvalue()


@pytest.mark.parametrize("request_", [Request(batches=0), Request(warmup=-1), Request(step_ms=-1), Request(seed=-1)])
def test_a_bad_request_is_explained(request_):
    with pytest.raises(UnstallError, match=r"--[a-z-]+ must be"):
        profile_loader(Target(factory="builtins:list"), request_, Options(""))


def test_an_empty_loader_is_one_sentence(tmp_path):
    assert_one_sentence(unstall("loader", "builtins:list", cwd=tmp_path), "gave no batches")


def test_the_users_files_are_safe_in_the_folder_that_keeps_the_recording(tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/best.pt").write_text("good")
    script = write_script(
        tmp_path,
        "import torch\ntorch.save(0, 'results/best.pt')\nlist(torch.utils.data.DataLoader(range(20)))",
    )
    done = unstall("loader", "--batches", 5, "--out", "results", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "results/best.pt").read_text() == "good"
    assert unstall("report", "results", cwd=tmp_path).returncode == 0
