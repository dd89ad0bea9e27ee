"""Files as they really come."""

import codecs
import gzip
import json

import pytest
from pytest import approx
from support.traces import BACKWARD_THREAD, Trace, training

import unstall
from unstall.sources.traces import files

TEXT = training().text().encode()


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(TEXT),
        gzip.compress(TEXT[:500]) + gzip.compress(TEXT[500:]),
        codecs.BOM_UTF8 + TEXT,
        json.dumps(training().events).encode(),
        TEXT.replace(b'"args": {}', b'"args": {"GB/s": inf, "note": "a "b" c"}'),
        TEXT.replace(b'"args": {}', b'"args": {"bytes": [1], "inputs": [{"a": 1}, {"b": 2}]}'),
        TEXT.replace(b"aten::stack", b'a "b" \\d \x01 \xff'),
    ],
    ids=["gzip", "two members", "byte-order mark", "bare list", "invalid arguments", "odd arguments", "invalid name"],
)
def test_each_form_gives_what_the_clean_file_does(report_of, data):
    report, clean = report_of(data), report_of(TEXT)
    assert (report.lost, report.ledger, report.notes) == (clean.lost, clean.ledger, clean.notes)
    assert report.complete


def test_the_header_may_follow_the_events(report_of):
    header = {"deviceProperties": [{"id": 0, "name": "H100"}], "distributedInfo": {"rank": 3, "world_size": 8}}
    report = report_of(json.dumps({"traceEvents": training().events, **header}).encode())
    assert (report.devices[0].model, report.devices[0].rank) == ("H100", 3)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_gives_what_is_there_and_says_so(report_of, pack):
    trace = training(50)
    trace.events.sort(key=lambda event: "correlation" in event["args"])  # as torch writes them
    data = pack(trace.text().encode())
    report = report_of(data[: len(data) * 4 // 5])
    assert not report.complete and "cut short" in report.notes[0]
    assert 5 < report.steps < 50 and report.devices[0].idle_share == approx(0.59, abs=0.02)


def test_kernels_that_a_cut_took_from_one_thread_are_not_idle_time(report_of):
    trace = training(10)
    of_backward = {each["args"].get("correlation") for each in trace.events if each["tid"] == BACKWARD_THREAD} - {None}
    trace.events.sort(key=lambda event: event["args"].get("correlation") in of_backward)
    text = trace.text()
    report = report_of(text[: text.index(json.dumps(trace.events[-10])) + 20].encode())
    assert (report.loop_s, report.devices[0].compute_s) == approx((0.56, 5 * 0.041 + 0.018))


def test_an_event_with_no_time_is_left_out_and_counted(report_of):
    trace = training()
    trace.events[2]["ts"] = 0
    report = report_of(trace)
    assert report.loop_s == approx(0.3) and "1 event that could not be read" in report.notes[0]


def test_a_gpu_job_with_no_device_events_has_unknown_lost_time(report_of):
    trace = training(deviceProperties=[{"id": 0, "name": "H100"}])
    trace.events = [each for each in trace.events if "correlation" not in each["args"]]
    report = report_of(trace)
    assert (report.waiting_share, report.devices[0].idle_share, report.ledger["input"]) == (None, None, approx(0.12))
    assert "no device events" in report.notes[0]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "is empty"),
        (b"\x89PNG", "neither JSON nor"),
        (b'{"lr": 0.1}', "no `traceEvents`"),
        (b"[1, 2]", "no operator"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}', "no operator"),
        (TEXT[:60], "cut before its first event"),
        (TEXT.decode().encode("utf-16"), "UTF-16"),
        (TEXT.replace(b"cuda_runtime", b"xpu_runtime"), r"another kind of device \(xpu\)"),
    ],
    ids=range(8),
)
def test_what_is_no_usable_trace_is_refused_with_the_cause(report_of, data, said):
    with pytest.raises(unstall.UnstallError, match=f"trace.json .*{said}"):
        report_of(data)


def test_a_file_past_the_limit_is_refused_long_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_UNPACKED_BYTES", 100 << 20)
    monkeypatch.setattr(files, "_ENOUGH_TO_PROJECT_BYTES", 4 << 20)
    (path := tmp_path / "large.json.gz").write_bytes(gzip.compress(b" " * (1 << 20)) * 1000)
    sizes = []
    with pytest.raises(unstall.UnstallError, match="the limit for one trace"):
        sizes.extend(map(len, files.pieces_of(path)))
    assert sum(sizes) < 20 << 20


def test_names_are_masked_and_stay_text(report_of):
    secret, trace = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3o", Trace(deviceProperties=[{"name": "<i>card\x1b[2J"}])
    trace.operator(f"load token={secret}", 0, 5)
    trace.kernel(f"<script>x</script> {secret}", 1, 1, 4)
    trace.call("cudaStreamSynchronize", 2, 4.5)
    report = report_of(trace)
    assert report.devices[0].profile.operators[0].name.startswith("load token=")
    for output in (json.dumps(report.to_dict()), str(report), report.to_html()):
        assert secret not in output and "\x1b[2J" not in output
    assert "<script>x" not in report.to_html() and "<i>card" not in report.to_html()


def test_traces_can_be_compared_and_exported(tmp_path):
    slow, fast = training(20), training(20)
    for event in fast.events:
        event["ts"], event["dur"] = event["ts"] / 2, event["dur"] / 2
    before, after = slow.save(tmp_path / "before.json"), fast.save(tmp_path / "after.json.gz")
    comparison = unstall.compare(before, after)
    assert (comparison.verdict, comparison.speedup) == ("faster", approx(2))
    assert all(path.stat().st_size for path in unstall.load(before).export("csv", tmp_path / "tables"))


def test_a_trace_that_torch_writes_on_the_cpu(tmp_path):
    import torch

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    save = torch.profiler.tensorboard_trace_handler(str(tmp_path), use_gzip=True)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, schedule=schedule, on_trace_ready=save, with_stack=True) as run:
        for batch in torch.utils.data.DataLoader(torch.ones(16, 8), batch_size=4):
            with torch.profiler.record_function('a "quoted" name'):
                model(batch).sum().backward()
            optimizer.step()
            run.step()
    report = unstall.load(tmp_path).report()
    assert (report.train_steps, report.updates, report.pulls, report.complete) == (3, 3, 3, True)
    assert all(report.ledger[name] > 0 for name in ("input", "forward", "backward", "optimizer"))
