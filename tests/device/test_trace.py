"""`--trace`."""

import gzip
import json
import threading

import pytest
import torch
from support.cli import as_json, assert_one_sentence, unstall, write_script
from support.models import batches, train

from unstall import Run
from unstall.capture.install import recording
from unstall.capture.options import Options


def names_in(path):
    with gzip.open(path) as file:
        return [event.get("name", "") for event in json.load(file)["traceEvents"]]


def test_a_trace_for_each_cycle_with_our_phases_in_it(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch
        model = torch.nn.Linear(256, 256)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.utils.data.DataLoader(torch.rand(12 * 64, 256), batch_size=64):
            model(x).sum().backward()
            optimizer.step()
        """,
    )
    window = "--trace-wait", 1, "--trace-warmup", 1, "--trace-active", 2, "--trace-repeat", 2
    assert unstall("run", "--no-html", "--out", "run", *window, script, cwd=tmp_path).returncode == 0
    report = as_json("report", "run", cwd=tmp_path)
    assert report["trace"]["files"] == ["traces/cycle1/rank0.json.gz", "traces/cycle2/rank0.json.gz"]
    names = names_in(tmp_path / "run" / report["trace"]["files"][1])
    assert sorted(name for name in names if name.startswith("ProfilerStep")) == ["ProfilerStep#7", "ProfilerStep#8"]
    assert [names.count(f"unstall::{phase}") for phase in ("pull", "forward", "backward", "update")] == [2] * 4
    operators = {each["name"]: each for each in report["trace"]["operators"]}
    assert (operators["aten::addmm"]["calls"], operators["aten::addmm"]["device_ms"]) == (1, None)
    assert (report["steps"], report["probed_steps"]) == (12, 6)
    assert "loop_code" not in [finding["cause"] for finding in report["findings"]]


def test_with_no_model_each_batch_is_a_step_and_a_window_cut_short_is_kept(tmp_path):
    with recording(Options(str(tmp_path), trace=True, no_model=True)):
        list(batches(6))
    report = Run(tmp_path).report()
    assert "unstall::pull" in names_in(tmp_path / report.trace.files[0])
    assert "aten::stack" in str(report)


def test_workers_may_start_during_a_trace(recorded):
    with recorded(trace=True) as run:
        train(batches(5, num_workers=1), epochs=2)
    assert (run.summary.steps, run.summary.trace.steps) == (10, 5)
    assert "unstall::iter" in names_in(run.path / run.summary.trace.files[0])


def test_a_thread_that_ends_during_a_trace_stops_it(recorded):
    with recorded(trace=True) as run:
        thread = threading.Thread(target=train, args=(batches(6),))
        thread.start()
        thread.join()
    assert run.summary.trace.steps == 2


def test_a_run_too_short_says_so(recorded):
    with recorded(trace=True) as run:
        train(batches(4))
    assert run.summary.trace is None
    assert any("No trace was written" in note for note in run.summary.notes)
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("steps_before", [0, 3, 6])
def test_it_gives_way_to_the_jobs_own_profiler(recorded, steps_before):
    with recorded(trace=True) as run:
        train(batches(steps_before))
        with torch.profiler.profile() as own:
            train(batches(8))
    assert sum(event.name == "aten::relu" for event in own.events()) == 8
    assert any("gave way" in note for note in run.summary.notes)
    assert (run.summary.trace is not None) == (steps_before == 6)


def test_a_bad_window_is_refused(tmp_path):
    script = write_script(tmp_path, "")
    assert_one_sentence(unstall("run", "--trace-active", 0, script, cwd=tmp_path), "--trace-active", "from 1 up")
    assert not (tmp_path / ".unstall").exists()
