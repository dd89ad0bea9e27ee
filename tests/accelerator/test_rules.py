"""What only the test accelerator can count, or be made to do."""

import threading

import pytest
import torch
from support.accelerator import Deep, lag
from support.cli import as_json, unstall, write_script
from support.models import batches

import unstall as api
from unstall.pipeline import Prefetch
from unstall.store.tables import DEVICE_PROGRESS


def train(steps, model=None, loader=None):
    model = model or Deep(1)
    row = torch.ones(8, device=model[0].weight.device)
    for _ in loader or batches(steps):
        model(row).sum().backward()


def test_recording_adds_no_sync(recorded):
    before = lag.count("syncs")
    with recorded(layers=True, memory=True):
        train(20, Deep(1, long_ms=5))
        api.snapshot()
    assert lag.count("syncs") == before


def test_events_are_reused_and_none_is_left_out(recorded):
    torch.accelerator.synchronize()
    before = lag.count("events")
    with recorded() as run:
        train(600)
    assert len(run.log.rows(DEVICE_PROGRESS)) >= 600 * 5 - 1
    assert 0 < lag.count("events") - before < 600


def test_nothing_is_done_on_the_current_device_if_the_model_is_on_another(recorded):
    lag.forget_contexts()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, device="lag:1"))
    model.register_forward_hook(lambda *_: lag.launch(0.002, index=1))
    with recorded(layers=True) as run:
        train(100, model, Prefetch(batches(100)))
        api.snapshot()
    assert [device.index for device in run.summary.devices] == [1]


def test_prefetch_works_on_the_loops_device():
    seen = []
    torch.ones(1, device="lag:1")
    with torch.accelerator.device_index(1):
        list(
            Prefetch(batches(1, collate_fn=lambda _: seen.append((threading.get_ident(), torch.lag.current_device()))))
        )
    assert [(thread == threading.get_ident(), index) for thread, index in seen] == [(False, 1)]


def test_a_device_whose_events_have_no_times_gets_unknowns(tmp_path):
    lag.configure(times_events=False)
    with api.record(tmp_path) as run:
        train(100)
    report = run.report()
    assert (report.steps, report.device, report.waiting_share, report.findings) == (100, "lag", None, [])
    assert "cannot time" in report.notes[0]


@pytest.mark.parametrize("device", ["cpu", "lag"])
def test_an_unmodified_script_has_its_device_hooked_only_if_it_uses_it(tmp_path, request, device):
    script = write_script(
        tmp_path,
        f"""
        import torch
        from support import lag
        model = torch.nn.Linear(8, 8).to("{device}")
        for x in torch.utils.data.DataLoader(torch.ones(20, 8), num_workers=1):
            lag.launch(0.01) if "{device}" == "lag" else None
            model(x.to("{device}")).sum().backward()
        print("item" in vars(torch.Tensor), torch.lag.is_initialized())
        """,
    )
    done = unstall("run", "--no-html", script, cwd=tmp_path, env={"PYTHONPATH": str(request.path.parents[1])})
    assert done.stdout.split() == [str(device == "lag")] * 2, done.stderr
    assert as_json("report", cwd=tmp_path)["device"] == device
