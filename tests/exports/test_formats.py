"""trace, speedscope, csv and parquet."""

import collections
import csv
import errno
import functools
import http.server
import json
import os
import shutil
import threading
from pathlib import Path

import jsonschema
import pyarrow.parquet
import pytest
from exports.browser import TIMEOUT_MS
from exports.sample_runs import HOSTILE, SLOW_BATCH, SPELLED_OUT, command, long_run, with_everything
from support.recordings import Rank, save

import unstall
from unstall.report.exports import FORMATS, table_files, trace


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return unstall.load(save(tmp_path_factory.mktemp("exports") / "run", with_everything(HOSTILE)))


def exported(run, name, path, **options):
    run.export(name, path, **options)
    return json.loads(path.read_text(encoding="ascii"))


def slices_by_track(events):
    """Checks on the way that each track's slices nest, as viewers demand."""
    names = {
        (each["pid"], each.get("tid")): each["args"].get("name") for each in events if each["name"].endswith("_name")
    }
    tracks, open_until = collections.defaultdict(list), collections.defaultdict(list)
    for each in sorted((each for each in events if each["ph"] == "X"), key=lambda each: (each["ts"], -each["dur"])):
        key, end = (each["pid"], each["tid"]), round(each["ts"] + each["dur"], 3)
        ends = open_until[key] = [until for until in open_until[key] if until > each["ts"]]
        assert each["ts"] >= 0 and each["dur"] >= 0 and all(end <= until for until in ends), each
        ends.append(end)
        tracks[names[each["pid"], None].rpartition(" (")[0], names[key]].append(each)
    return tracks


def arrows(events):
    """For each, the slice that it leaves and the slice that it reaches."""
    ends = collections.defaultdict(list)
    for flow in (each for each in events if each["ph"] in "sf"):
        on_track = (each for each in events if each["ph"] == "X" and each["tid"] == flow["tid"])
        ends[flow["id"]] += [each for each in on_track if each["ts"] <= flow["ts"] < each["ts"] + each["dur"]]
    return list(ends.values())


def test_a_trace_has_each_process_its_phases_and_an_arrow_from_each_batch_to_its_step(run, tmp_path):
    events = exported(run, "trace", tmp_path / "trace.json")["traceEvents"]
    tracks = slices_by_track(events)
    steps, phases = tracks["rank 0 trainer", "steps"], tracks["rank 0 trainer", "phases"]
    assert collections.Counter(each["name"] for each in steps) == {"step": 80, "evaluation step": 5}
    for bucket, seconds in run.report().ledger.items():
        assert sum(each["dur"] for each in phases if each["name"] == bucket) == pytest.approx(seconds * 1e6, abs=1)
    assert len({each["pid"] for each in events}) == 5
    assert len(tracks[f"rank 0 {HOSTILE} worker 1", "batches"]) == 2 * (1 + 20)
    assert len(arrows(events)) == 80
    for batch, phase in arrows(events):
        step = steps[batch["args"]["step"] - 1]
        assert phase["name"] == "forward"
        assert max(step["ts"], batch["ts"] + batch["dur"] - 0.01) <= phase["ts"] < step["ts"] + step["dur"]


def test_layers_nest_in_their_pass_and_run_backwards_in_backward(run, tmp_path):
    tracks = slices_by_track(exported(run, "trace", tmp_path / "trace.json", steps="10")["traceEvents"])
    layers = tracks["rank 0 trainer", "layers"]
    assert [(each["cat"], each["name"], round(each["dur"])) for each in layers] == [
        *(("forward", "Net", 3500), ("forward", HOSTILE, 1000), ("forward", "head", 2000)),
        *(("backward", "Net", 3500), ("backward", "head", 2000), ("backward", HOSTILE, 1000)),
    ]
    begins = {each["name"]: each["ts"] for each in tracks["rank 0 trainer", "phases"]}
    assert [layers[0]["ts"], layers[3]["ts"]] == pytest.approx([begins["forward"], begins["backward"]], abs=0.01)


@pytest.mark.parametrize(
    ("steps", "numbers"), [("25-27", [25, 26, 27]), ("-2", [1, 2]), ("84:", [84, 85]), ("85-999", [85])]
)
def test_a_range_of_steps_keeps_their_batches(run, tmp_path, steps, numbers):
    events = exported(run, "trace", tmp_path / "trace.json", steps=steps)["traceEvents"]
    assert [each["args"]["step"] for each in slices_by_track(events)["rank 0 trainer", "steps"]] == numbers
    assert sorted(batch["args"]["step"] for batch, _ in arrows(events)) == numbers


def test_a_rank_that_never_reached_the_range_has_no_steps_in_it(tmp_path):
    run = unstall.load(save(tmp_path / "run", *(long_run(5 + rank, 0, placement=(rank, 2)) for rank in (0, 1))))
    tracks = slices_by_track(exported(run, "trace", tmp_path / "trace.json", steps="6-")["traceEvents"])
    assert [key for key in tracks if key[1] == "steps"] == [("rank 1 trainer", "steps")]


_ASK_PERFETTO = """async query => {
    const rows = (await app.trace.engine.query(query)).iter({value: "str"}), values = [];
    for (; rows.valid(); rows.next()) values.push(rows.value);
    return values;
}"""


@pytest.mark.skipif("PERFETTO_UI" not in os.environ, reason="PERFETTO_UI does not name a folder with Perfetto's UI")
def test_perfetto_reads_the_trace_without_complaint(run, tmp_path, browser):
    events = exported(run, "trace", tmp_path / "trace.json")["traceEvents"]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.environ["PERFETTO_UI"])
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}/"
        page.set_default_timeout(TIMEOUT_MS)
        page.route(lambda url: not url.startswith(home), lambda route: route.abort())
        page.goto(home)
        page.locator("input[type=file]").first.set_input_files(tmp_path / "trace.json")
        page.wait_for_function("() => window.app?.trace")
        complaints, counts = (
            page.evaluate(_ASK_PERFETTO, query)
            for query in (
                "select name as value from stats where value > 0 and severity != 'info'",
                "select count(*) || '' as value from slice union all select count(*) || '' from flow",
            )
        )
        server.shutdown()
    assert (complaints, counts) == ([], [str(sum(each["ph"] == kind for each in events)) for kind in "Xs"])


def test_speedscope_gets_lost_time_by_bucket_and_line(run, tmp_path):
    document = exported(run, "speedscope", tmp_path / "stacks.json")
    frames = [frame["name"] for frame in document["shared"]["frames"]]
    assert [profile["name"] for profile in document["profiles"]] == ["lost time", "trainer", "workers"]
    lost, by_root = document["profiles"][0], collections.Counter()
    for stack, seconds in zip(lost["samples"], lost["weights"], strict=True):
        by_root[tuple(frames[frame] for frame in stack[:2])] += seconds
    report = run.report()
    assert by_root["checkpoint", "main (train.py:50)"] == pytest.approx(0.24)
    assert by_root["input", f"{HOSTILE} ({HOSTILE}.py:20)"] == pytest.approx(report.lost["input"], rel=0.01)
    assert lost["endValue"] == pytest.approx(report.waiting_share * report.loop_s)


def test_speedscopes_own_schema_takes_it(run, tmp_path):
    if (program := shutil.which("speedscope")) is None:
        pytest.skip("speedscope is not on PATH: npm install --global speedscope")
    schema = Path(program).resolve().parents[1] / "dist" / "release" / "file-format-schema.json"
    jsonschema.validate(exported(run, "speedscope", tmp_path / "stacks.json"), json.loads(schema.read_text()))


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, strict=True))


def test_parquet_tables_add_up_to_the_report_and_unknown_is_null(run, tmp_path):
    steps, batches = (pyarrow.parquet.read_table(path).to_pydict() for path in run.export("parquet", tmp_path / "out"))
    report = run.report()
    assert (steps["step"], sum(steps["is_evaluation"])) == (list(range(1, 86)), 5)
    assert sum(steps["input_s"]) == pytest.approx(report.ledger["input"])
    for row, seconds in enumerate(steps["duration_s"]):
        assert sum(steps[f"{bucket}_s"][row] for bucket in report.ledger) == pytest.approx(seconds)
    slow = {name: column[SLOW_BATCH] for name, column in batches.items()}
    expected = {"epoch": 1, "batch": 26, "step": 26, "worker": 1, "samples": 8, "tokens": None}
    assert {name: slow[name] for name in expected} == expected
    assert (slow["fetch_s"], slow["lost_s"]) == pytest.approx((0.4, steps["lost_s"][25]), abs=1e-4)
    name = HOSTILE.replace("\udc80", "\\udc80")
    assert (slow["loader"], batches[f"tag_{name}"][:2]) == (name, [3, 0])


def test_csv_has_the_same_rows_and_no_cell_is_a_formula(run, tmp_path):
    written = run.export("csv", tmp_path / "à.csv", steps="26-30")
    assert [path.name for path in written] == ["à.csv", "à.batches.csv"]
    for path, same in zip(written, run.export("parquet", tmp_path / "à.parquet", steps="26-30"), strict=True):
        rows, wanted = read_csv(path), pyarrow.parquet.read_table(same).to_pylist()
        assert [row["step"] for row in rows] == ["26", "27", "28", "29", "30"]
        assert [float(row["lost_s"]) for row in rows] == pytest.approx([row["lost_s"] for row in wanted], abs=1e-9)
    assert (rows[0]["loader"], rows[0]["tokens"]) == ("'" + SPELLED_OUT, "")
    assert list(rows[0])[-1] == f"tag_{SPELLED_OUT}"


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "graph"])
def test_a_run_of_one_step_and_no_loader_exports(tmp_path, monkeypatch, capsys, name):
    rank, out = Rank(), tmp_path / f"out.{name}"
    rank.step()
    done = command(monkeypatch, capsys, "export", save(tmp_path / "run", rank), "--format", name, "--out", out)
    assert done == (0, "", f"unstall: wrote {out}\n")
    assert out.stat().st_size > 100


@pytest.mark.parametrize(
    ("name", "module", "part"), [("trace", trace, "layer_spans"), ("csv", table_files, "batch_tables")]
)
def test_a_failed_export_leaves_what_was_there(run, tmp_path, monkeypatch, name, module, part):
    def disk_fills(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out.csv").write_text("precious")
    monkeypatch.setattr(module, part, disk_fills)
    with pytest.raises(unstall.UnstallError, match="No space left"):
        run.export(name, tmp_path / "out.csv")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "precious")]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--format svg --out x", "trace, speedscope, graph, csv, parquet"),
        ("--format trace --out x --steps 9-3", "such as 100-200"),
        ("--format trace --out x --steps 0-3", "counted from 1"),
        ("--format csv --out x --steps 86-", "only 85"),
        ("--format speedscope --out x --steps 1-3", "whole run"),
        ("--format trace --out .", "is a folder"),
        ("--format trace --out absent/x", "no folder absent"),
        ("--format csv --out absent/x", "Cannot write absent/x"),
        ("--format csv --out notes.txt", "is a file"),
    ],
)
def test_bad_input_gets_one_sentence_and_writes_nothing(run, tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").touch()
    code, _, err = command(monkeypatch, capsys, "export", run.path, *words.split())
    assert (code, len(err.splitlines()), os.listdir()) == (2, 1, ["notes.txt"])
    assert said in err
