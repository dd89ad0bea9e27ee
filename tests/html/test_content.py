"""What goes into a run's page, read without a browser."""

import dataclasses
import html
import json
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from exports.sample_runs import command, long_run, one_slow_batch, with_everything
from support.cli import TIMEOUT_S
from support.cli import unstall as run_unstall
from support.jobs import Loading, add_monitor
from support.recordings import Rank, job_of, report_of, save

import unstall
from unstall.analysis.job import Job
from unstall.analysis.loop.slices import extremes_in_slices, lost_in_slices
from unstall.report.document import Table
from unstall.report.documents.run import illustrated_run, run_document
from unstall.report.renderers.markdown import to_markdown
from unstall.report.renderers.page import to_page
from unstall.report.renderers.terminal import to_text
from unstall.results.hang import Hang
from unstall.results.report import make_report
from unstall.store import tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Category

LARGEST_PAGE = 10_000_000


def page_of(*ranks, **options):
    job = job_of(*ranks)
    return to_page(illustrated_run(job, make_report(job), **options))


def figures_in(page):
    return json.loads(re.search(r'id="figures">(.*?)</script>', page)[1])


def test_a_million_steps_fit_and_keep_their_one_spike():
    page = page_of(long_run(1_000_000, slow_step=654_321, workers=8))
    print(f"{len(page.encode()):,} bytes")
    assert len(page.encode()) <= LARGEST_PAGE
    spikes = [trace for trace in figures_in(page)["utilisation-0"]["data"] if "customdata" in trace]
    assert max(max(trace["y"]) for trace in spikes) == pytest.approx(300, abs=0.01)
    assert "at step 654,321: 300 ms lost to input" in page


def test_1024_ranks_fit_and_the_one_that_waits_is_not_lost_among_them():
    page = page_of(*(long_run(200, 100 * (rank == 777), workers=1, placement=(rank, 1024)) for rank in range(1024)))
    print(f"{len(page.encode()):,} bytes")
    assert len(page.encode()) <= LARGEST_PAGE
    heat = figures_in(page)["ranks-0"]["data"][0]
    assert set(np.array(heat["customdata"])[np.array(heat["z"]) == 100]) == {777}
    assert re.search(r"Rank 777, [^<]* at step 100: 300 ms lost to input", page)


def test_slices_share_out_lost_time_exactly():
    rank = Rank()
    rank.step()
    rank.do(Activity.CHECKPOINT, 100)
    rank.step()
    index = job_of(rank).lead
    lost = lost_in_slices(index.spans, index.spans.start[0] + np.array([-1, 0, 0.02, 0.05, 0.115, 1]))
    assert lost[:, Category.checkpoint] == pytest.approx([0, 0.01, 0.03, 0.06, 0], abs=1e-6)
    assert lost.sum(axis=0) == pytest.approx(index.lost, abs=1e-6)


def test_a_reduced_curve_keeps_its_peaks_and_troughs():
    values = np.ones(100_000)
    values[[123, 77_777]] = 9, -9
    kept = extremes_in_slices(np.arange(len(values)), values, len(values), 50)
    assert {123, 77_777} <= set(kept)
    assert len(kept) <= 100


def test_the_graph_adds_up_to_the_headline():
    rank = with_everything()
    job = job_of(rank)
    areas = {
        each.get("name"): each
        for each in figures_in(to_page(illustrated_run(job, make_report(job))))["utilisation-0"]["data"][:5]
    }
    widths = np.diff(areas["model"]["x"])
    assert widths @ areas["model"]["y"][:-1] / widths.sum() == pytest.approx(
        1 - make_report(job).waiting_share, abs=2e-3
    )
    assert widths @ areas["checkpoint"]["y"][:-1] == pytest.approx(0.24, abs=2e-3)


@pytest.mark.parametrize(("in_group", "starts"), [(False, [0, 0.5]), (True, [0, 0])])
def test_hosts_share_one_axis_by_their_wall_clocks_or_better_by_their_steps(tmp_path, in_group, starts):
    def folder_of(number, clock_ms):
        rank = Rank(100 + number, started_ms=clock_ms, host=f"host{number}")
        rank.writer.note(facts.Placement(number, 2, in_group=in_group))
        rank.now += 500 * number
        with rank.inside(Activity.BACKWARD):
            rank.add(tables.STEPS, time=rank.now + clock_ms)
            rank.spend(100)
        return save(tmp_path / str(number), rank)

    unstall.load(folder_of(0, 0), folder_of(1, 9e6)).export("csv", tmp_path / "steps.csv")
    assert np.genfromtxt(tmp_path / "steps.csv", delimiter=",", names=True)["start_s"] == pytest.approx(starts)


def test_a_run_with_next_to_nothing_leaves_sections_out():
    rank = Rank()
    rank.step()
    page = page_of(rank)
    assert set(figures_in(page)) == {"utilisation-0", "distributions-0"}
    assert "No finding" in page
    assert "a day" not in page.partition("<script type")[0]


def test_the_worker_curve_rises_until_loading_keeps_up():
    page = page_of(Loading([35] * 200, workers=1).build())
    figure = figures_in(page)["workers-0"]
    predicted = next(trace["y"] for trace in figure["data"] if trace.get("name") == "predicted")
    rates = dict(zip(figure["layout"]["xaxis"]["ticktext"], predicted, strict=True))
    assert [rates[count] for count in "1248"] == pytest.approx([8 / 0.035, 16 / 0.035, 800, 800], rel=0.1)
    assert "Rows: 4 workers would give 3." in page


def test_a_gpu_gets_its_curves_and_a_lane():
    rank = Rank()
    rank.writer.note(facts.DeviceInfo("cuda", 0, "H100", "b", 10**9))
    monitor = add_monitor(rank)
    for number, name in enumerate(["GPU-a", "GPU-b"]):
        monitor.writer.note(facts.Gpu(number, name, "H100"))
    for step in range(10):
        for gpu in (0, 1):
            monitor.add(tables.GPUS, time=rank.now + 1, gpu=gpu, utilization=step if gpu else 99, memory=5)
        rank.add(tables.MEMORY, time=rank.now + 1, in_use=100 + step, reserved=200)
        rank.step()
        rank.add(tables.DEVICE_PROGRESS, queued=rank.now, done=rank.now + 5)
        rank.spend(20)
    figures = figures_in(page_of(rank))
    assert figures["machine-0"]["data"][0]["y"] == list(range(10))
    assert [(each["name"], max(each["y"])) for each in figures["machine-1"]["data"]] == [
        ("in use", 109),
        ("reserved", 200),
        ("whole GPU", 5),
    ]
    assert figures["stalls-0"]["layout"]["yaxis"]["ticktext"] == ["device", "training process"]


def test_every_output_has_every_table_and_finding():
    document = run_document(report_of(with_everything()))
    assert {"Host time (cpu)", "Steps", "Hottest lines", "Host host"} <= {each.title for each in document.details}
    rows = [row for each in document.details for part in each.parts if isinstance(part, Table) for row in part.rows]
    page, text, markdown = to_page(document), to_text(document, width=1000), to_markdown(document).replace("\\", "")
    assert page.count("<tr><td") == len(rows)
    for output in (html.unescape(page), text, markdown):
        assert all(word in output for row in rows for cell in row for word in str(cell).split())
        assert all(each.title in output and each.loss in output for each in document.verdict)


def test_a_speed_up_that_is_only_a_bound_says_so_in_every_output():
    report = report_of(with_everything())
    bound = dataclasses.replace(report.findings[0], speedup=1.5, low=1.0, high=1.5, is_upper_bound=True)
    document = run_document(dataclasses.replace(report, findings=[bound], minor=[]))
    for output in (to_page(document), to_text(document), to_markdown(document)):
        assert "at most 1.50x" in output
        assert "1.00-1.50" not in output


def test_a_cell_has_its_value_whatever_unit_it_is_shown_in():
    page = page_of(with_everything())
    assert re.search(r'>checkpoint</td><td class="figure" data-value="0.24">240 ms<', page)


def test_step_times_are_the_same_under_the_histogram_and_in_the_table_and_say_whose_they_are():
    page = page_of(*(long_run(30, slow_step=10 * rank, placement=(rank, 2)) for rank in range(2)))
    in_table = re.search(r">step \(rank 0\)<.*>([^<]+)</td></tr>", page)[1]
    assert re.search(r"Step time, rank 0</h3>\s*<figcaption>[^<]*longest ([^<]+)\.<", page)[1] == in_table
    assert "lost in a step (ranks 0-1)" in page


def test_a_page_goes_through_all_ranks_twice_at_most(monkeypatch):
    job = job_of(*(long_run(30, slow_step=10, placement=(rank, 4)) for rank in range(4)))
    report, passes, real = make_report(job), [], Job.map
    monkeypatch.setattr(Job, "map", lambda *arguments: passes.append(1) or real(*arguments))
    assert "ranks-0" in figures_in(to_page(illustrated_run(job, report)))
    assert len(passes) <= 2


def test_a_comparison_and_a_prediction_show_themselves_as_text_and_in_a_notebook(tmp_path):
    before, after = (save(tmp_path / str(ms), Loading([ms] * 100, workers=0).build()) for ms in (12, 1))
    results = {"Faster: ": unstall.compare(before, after), "With ": unstall.load(before).whatif("num_workers=2")}
    for opening, result in results.items():
        assert str(pickle.loads(pickle.dumps(result))).startswith(opening)
        cell = result._repr_html_()
        assert f">{opening}" in html.unescape(cell)
        assert len(cell) < 100_000


def test_the_cost_counts_every_rank(tmp_path, monkeypatch, capsys):
    ranks = [Loading([10] * 20, workers=0, rank=(rank, 4)).build(100 + rank) for rank in range(4)]
    _, out, _ = command(monkeypatch, capsys, "report", save(tmp_path / "run", *ranks), "--gpu-hour-cost", "5")
    assert "Waiting costs $240 a day of training: under $0.01 in this run, for 4 GPUs at $5.00 an hour." in out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--html", "absent/page.html"], "there is no folder absent"),
        (["--html", "run"], "is a folder"),
        (["--html", "run/host-100-0.rec"], "recording"),
        (["--gpu-hour-cost", "nan"], "above zero"),
        (["--json", "--markdown"], "choose one"),
    ],
)
def test_bad_options_get_one_sentence_before_any_output(tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    code, out, err = command(monkeypatch, capsys, "report", save(tmp_path / "run", one_slow_batch().build()), *words)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert said in err


@pytest.mark.parametrize("words", [["--html", "absent/page.html"], ["--html", "page.html", "--no-html"]])
def test_a_job_is_not_started_if_its_page_cannot_be_written(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    code, _, err = command(monkeypatch, capsys, "run", *words, "--", "touch", "started")
    assert (code, len(err.splitlines()), os.listdir()) == (2, 1, [])


FACTORY = """
import time, unstall
def make():
    for _ in range(12):
        unstall.tag("<flac>")
        time.sleep(0.02)
        yield [0]
"""


def test_a_loader_profile_has_a_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.py").write_text(FACTORY)
    words = "loader", "--batches", 10, "--warmup", 1, "--step-ms", 1, "--html", "page.html", "--json", "data:make"
    assert json.loads(command(monkeypatch, capsys, *words)[1])["batches"] == 10
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    labels = [figure["layout"]["yaxis"]["ticktext"] for figure in figures_in(page).values()]
    assert {"p99", "data.py:6", "&lt;flac&gt;"} <= {label for each in labels for label in each}
    assert "<b>Fix:</b>" in page.partition('class="sections"')[0]


def test_a_hang_comes_first():
    rank = Loading([1] * 20, workers=0).build()
    job = job_of(rank)
    report = dataclasses.replace(make_report(job), hang=Hang(75, "A <worker> is silent.", "Look.", [0], []))
    assert re.search(
        r'id="hang".*for 75.0 s.*A &lt;worker&gt; is silent.*id="verdict"', to_page(run_document(report)), re.S
    )


def test_a_pickled_report_still_has_its_page(tmp_path):
    report = unstall.load(save(tmp_path / "run", one_slow_batch().build())).report()
    assert pickle.loads(pickle.dumps(report)).to_html() == report.to_html()


SOURCES = {
    "with_bom": (
        "\ufeffdef wait(time): time.sleep(0.06)  # déjà lu\n".encode(),
        "def wait(time): time.sleep(0.06)  # déjà lu",
    ),
    "with_crlf": (b"def wait(time):\r\n    time.sleep(0.06)  # </script>\r\n", "time.sleep(0.06)  # &lt;/script&gt;"),
    "in_latin1": ("# coding: latin-1\ndef wait(time):\n    time.sleep(0.06)  # café\n".encode("latin-1"), "# café"),
}
SCRIPT = f"""
import time, unstall, {", ".join(SOURCES)}
def load():
    for module in [{", ".join(SOURCES)}] * 3:
        yield module.wait(time)
for batch in unstall.batches(load()):
    unstall.step()
"""
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from unstall.cli.main import main; main()"


def test_odd_sources_and_paths_read_right_on_a_machine_with_neither_them_nor_torch(tmp_path):
    project = tmp_path / "mon projet é"
    project.mkdir()
    (project / "en route.py").write_text(SCRIPT)
    for name, (source, _) in SOURCES.items():
        (project / f"{name}.py").write_bytes(source)
    done = run_unstall("run", "--out", tmp_path / "à part", "--", sys.executable, "en route.py", cwd=project)
    assert done.returncode == 0, done.stderr
    assert f"Full report: {tmp_path}/à part/report.html" in done.stderr
    assert ">Waiting <em" in (tmp_path / "à part" / "report.html").read_text(encoding="utf-8")
    project.rename(tmp_path / "gone")
    moved = (tmp_path / "à part").rename(tmp_path / "copié ici")
    words = [sys.executable, "-c", WITHOUT_TORCH, "report", moved, "--json", "--html", "là.html"]
    done = subprocess.run(
        words, cwd=tmp_path, capture_output=True, timeout=TIMEOUT_S, env={**os.environ, "LC_ALL": "C"}
    )
    assert json.loads(done.stdout)["steps"] == 9, done.stderr
    page = (tmp_path / "là.html").read_text(encoding="utf-8").partition("<script type")[0]
    assert all(f"{shown}</td>" in page for _, shown in SOURCES.values())
    assert "mon projet é/with_bom.py:1  def" in page
