"""A device that cannot be timed. `meta` stands in for MPS, XPU and XLA."""

import csv
import io
import json
import re
import time

import pytest
import torch
from support.jobs import Loading
from support.recordings import save

import unstall
from unstall.report.live import show_lines, show_once, views
from unstall.sources.recorded.live import LiveRun
from unstall.timeline import facts

DEPENDS_ON_THE_DEVICE = re.compile(r"lost.*|waiting_share|speedup|busy_s|own_lost_s|peers_s|last_share|idle_s|phases")
A_FIGURE = re.compile(r"[Ww]aiting:? <?\d|[\d.]+ m?s lost|No finding|\$\d")


def values_of(node, keys):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else []):
        yield from [value] if keys.fullmatch(str(key)) else values_of(value, keys)


def with_module(device):
    model = torch.nn.Linear(2, 1).to(device)
    return lambda batch: model(batch.to(device)).sum().backward()


def with_no_module(device):
    weight = torch.ones(2, 1, device=device, requires_grad=True)
    return lambda batch: (batch.to(device) @ weight).sum().backward()


def behind_a_cpu_module(device):
    first, rest = torch.nn.Linear(2, 2).requires_grad_(False), with_module(device)
    return lambda batch: rest(first(batch))


def inference(device):
    model = torch.nn.Linear(2, 1).to(device)
    return torch.no_grad()(lambda batch: model(batch.to(device)))


@pytest.mark.parametrize("make_step", [with_module, with_no_module, behind_a_cpu_module, inference])
def test_the_device_is_named_and_lost_time_is_unknown(recorded, make_step):
    with recorded() as run:
        step = make_step("meta")
        for batch in torch.utils.data.DataLoader(torch.ones(20, 2)):
            step(batch)
            time.sleep(0.005)
        snapshot = unstall.snapshot()
    report = run.summary
    assert (report.device, report.devices[0].is_timed, report.waiting_share, report.findings) == (
        "meta",
        False,
        None,
        [],
    )
    assert (snapshot.steps, snapshot.forward_s) == (20, None)


def test_a_dry_run_on_meta_leaves_a_cpu_job_a_cpu_job(recorded):
    with recorded() as run:
        with_module("meta")(torch.ones(1, 2))
        step = with_module("cpu")
        for batch in torch.utils.data.DataLoader(torch.ones(20, 2)):
            step(batch)
            time.sleep(0.005)
    assert (run.summary.device, run.summary.waiting_share > 0.2) == ("cpu", True)


def test_no_output_gives_a_figure_that_depends_on_the_device(tmp_path):
    ranks = [Loading([60] * 100, rank=(index, 2), epochs=2).build(100 * (index + 1)) for index in range(2)]
    for rank in ranks:
        rank.writer.note(facts.DeviceInfo("mps", is_timed=False))
    run = unstall.load(save(tmp_path / "run", *ranks))
    report, prediction, comparison = run.report(), run.whatif("num_workers=8"), unstall.compare(run, run)
    assert set(values_of(report.to_dict(), DEPENDS_ON_THE_DEVICE)) == {None}
    assert (report.wait_ms, report.lines, report.minor) == (None, {}, [])
    assert not [name for name in report.to_metrics() if "lost" in name or "wait" in name]
    assert (prediction.speedup, prediction.replay_error, "mps" in prediction.declined) == (None, None, True)
    assert (comparison.unmatched, comparison.speedup, comparison.before.waiting_share) == ("device", None, None)

    view, screen, lines, compared = next(views(LiveRun(run.path, 60), 1)), *(io.StringIO() for _ in range(3))
    show_once(view, screen)
    show_lines([view], lines)
    print(comparison, file=compared)
    page = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]+>", "", report.to_html(gpu_hour_cost=2))
    texts = [
        str(report),
        report.to_markdown(gpu_hour_cost=2),
        page,
        *(each.getvalue() for each in (screen, lines, compared)),
    ]
    for text in texts:
        assert ("mps" in text, A_FIGURE.search(text)) == (True, None), text

    for table in run.export("csv", tmp_path / "tables"):
        assert {row["lost_s"] for row in csv.DictReader(table.read_text().splitlines())} == {""}
    trace, stacks = (json.loads(run.export(name, tmp_path / name)[0].read_text()) for name in ("trace", "speedscope"))
    assert set(values_of(trace, DEPENDS_ON_THE_DEVICE)) == {None}
    assert "lost time" not in [profile["name"] for profile in stacks["profiles"]]
