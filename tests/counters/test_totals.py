"""`unstall.snapshot`, `unstall.reset`, and switching on from the environment."""

import dataclasses
import mmap
import os
import subprocess
import sys
import time

import pytest
import torch
from support.cli import as_json, write_script
from support.cli import unstall as command
from support.models import Model, Rows, batches, sgd, train
from torch.utils.data import DataLoader

import unstall


def test_each_stage_has_its_total(recorded):
    model = Model(forward_s=0.02, backward_s=0.03)
    optimizer = sgd(model)
    with recorded() as run:
        for x in DataLoader(Rows(3, seconds=0.01)):
            y = model(x)
            with unstall.span("loss"):
                time.sleep(0.015)
            y.sum().backward()
            optimizer.step()
            unstall.count("rows", len(x))
        totals = unstall.snapshot()
    ledger = run.summary.ledger
    slack = ledger["gc"] + ledger["other"] + 1e-3  # the totals do not set collections apart
    assert (totals.steps, totals.counts, totals.spans["loss"].calls) == (3, {"rows": 3}, 3)
    assert totals.forward_s >= 0.06
    assert totals.loss_s >= totals.spans["loss"].total_s >= 0.045
    assert totals.forward_s + totals.loss_s == pytest.approx(ledger["forward"], abs=slack)
    assert (totals.backward_s, totals.optimizer_s) == pytest.approx(
        (ledger["backward"], ledger["optimizer"]), abs=slack
    )
    assert totals.loader_s == pytest.approx(ledger["input"] + ledger["epoch_boundary"], abs=slack)
    assert totals.to_dict()["spans/loss/calls"] == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        totals.steps = 0
    with pytest.raises(TypeError):
        totals.counts["rows"] = 0


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_on_the_cpu_memory_is_the_processs(recorded):
    class Hungry(Model):
        def forward(self, x):
            # New pages, since malloc may hand out freed memory that is still resident.
            activations = torch.frombuffer(mmap.mmap(-1, 100_000_000), dtype=torch.float32).fill_(1)
            return self.layers(x).sum() * activations[:1]

    with recorded(memory=True) as run:
        train(batches(6), Hungry())
        totals = unstall.snapshot()
    memory = run.summary.devices[0].memory
    assert (memory.of, memory.steps_measured, totals.reserved_after_forward_bytes) == ("process", 6, None)
    assert memory.in_use["after_forward"].median_bytes - memory.in_use["before_step"].median_bytes > 90e6
    assert totals.in_use_after_forward_bytes == memory.in_use["after_forward"].max_bytes


def test_reset_zeroes_the_totals_and_not_the_recording(recorded):
    with recorded() as run:
        train(batches(3))
        unstall.count("rows", 5)
        earlier = unstall.snapshot()
        unstall.reset()
        assert not any(unstall.snapshot().to_dict().values())
        train(batches(2))
        unstall.count("rows", 2)
        later = unstall.snapshot()
    assert [(each.steps, each.counts["rows"]) for each in (earlier, later)] == [(3, 5), (2, 2)]
    assert (run.summary.steps, run.summary.counts) == (5, {"rows": 7})
    assert unstall.snapshot() == unstall.Snapshot(recording=False)


SCRIPT = """
    import sys, time
    import unstall

    for batch in unstall.batches([[1, 2]] * 5):
        with unstall.span("work"):
            time.sleep(0.001)
        unstall.tag("kind")
        unstall.count("rows", len(batch))
        unstall.step()
    print(unstall.snapshot().steps, {"torch", "numpy"} & set(sys.modules))
"""


@pytest.mark.parametrize("switch", ["0", "1"])
def test_the_environment_switches_it_on_with_neither_torch_nor_numpy(tmp_path, switch):
    script = write_script(tmp_path, SCRIPT)
    environment = {**os.environ, "UNSTALL": switch}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == f"{5 * int(switch)} set()\n"
    if switch == "0":
        assert (done.stderr, os.listdir(tmp_path)) == ("", [script.name])
        return
    assert "unstall report" in done.stderr
    # Neither our own commands nor a program that records nothing leave a run that would pass for the latest.
    assert command("report", cwd=tmp_path, env=environment).returncode == 0
    subprocess.run([sys.executable, "-c", "import unstall"], cwd=tmp_path, env=environment, check=True)
    report = as_json("report", cwd=tmp_path)
    assert (report["steps"], report["counts"], report["complete"]) == (5, {"rows": 10}, True)
    assert report["hosts"][0]["machine_cores"]


def test_steps_ends_a_loop_of_marked_steps(tmp_path):
    done = command("run", "--steps", 3, write_script(tmp_path, SCRIPT), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    assert as_json("report", cwd=tmp_path)["steps"] == 3
