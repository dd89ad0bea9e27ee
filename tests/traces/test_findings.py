"""What is found in a trace, and what its fix is predicted to give."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from support.traces import NCCL, Trace, training

import unstall
from unstall.analysis.job import analyse
from unstall.diagnosis.own_trace import with_own_trace
from unstall.errors import UnstallError
from unstall.report.charts.steps import step_timelines
from unstall.report.documents.run import run_document
from unstall.results.report import make_report
from unstall.sources.opening import open_source

ADD = "vectorized_elementwise_kernel"


def causes(found):
    return [each.cause for each in found]


def card(major):
    return {"deviceProperties": [{"id": 0, "name": "A card", "computeMajor": major}]}


def launch(trace, at, host_ms, device_ms, name=ADD, operator="aten::add"):
    trace.operator(operator, at, at + host_ms)
    trace.kernel(name, at + host_ms, at + host_ms, at + host_ms + device_ms)


def small_kernels(steps=4, first_pause=0):
    """Each step launches 100 kernels of 0.02 ms, one every 0.1 ms."""
    trace = Trace()
    for step in range(steps):
        start = 10 * step + first_pause
        trace.step(start * bool(step), start + 10)
        for number in range(100):
            launch(trace, start + 0.1 * number, 0.07, 0.02)
    if first_pause:
        trace.operator("aten::cudnn_convolution", 0, first_pause)
        trace.call("cudaMalloc", 1, 2)
    return trace


def reading_back(host_ms, device_ms, steps=10):
    """The host prepares a step, launches it, and reads its result. With no read, the slower side sets the pace."""
    trace, length = Trace(), host_ms + device_ms
    for at in range(0, steps * length, length):
        trace.step(at, at + length)
        launch(trace, at, host_ms, device_ms - 0.02)
        trace.operator("aten::item", at + host_ms + 0.001, at + length)
        trace.call("cudaStreamSynchronize", at + host_ms + 0.002, at + length - 0.001)
    return trace


@pytest.mark.parametrize(("loader", "cause"), [("_SingleProcess", "no_workers"), ("_MultiProcessing", "input")])
def test_a_wait_for_a_loader_is_named_by_whether_it_has_workers(report_of, loader, cause):
    trace = Trace()
    for step in range(3):
        trace.training_step(100 * step, f"{loader}DataLoaderIter")
    found = report_of(trace).findings[0]
    assert (found.cause, found.lost_s, found.is_upper_bound) == (cause, approx(0.12), cause == "input")
    assert found.low < 1 / 0.6 <= found.high * 1.001


def test_small_kernels_are_launch_bound_however_short_the_trace(report_of):
    (found,) = report_of(small_kernels()).findings
    assert (found.cause, found.where.function, found.is_upper_bound) == ("launch_bound", "aten::add", True)
    assert found.speedup == approx(5, rel=0.05)
    assert "forward" in found.title and any("profiler itself" in line for line in found.evidence)


@pytest.mark.parametrize(("host_ms", "device_ms"), [(4, 4), (9, 3), (2, 8)])
def test_removing_a_sync_gains_only_until_the_slower_side_sets_the_pace(report_of, host_ms, device_ms):
    found = next(each for each in report_of(reading_back(host_ms, device_ms)).findings if each.cause == "host_sync")
    after = 10 * max(host_ms, device_ms) + min(host_ms, device_ms)
    assert found.speedup == approx(10 * (host_ms + device_ms) / after, rel=0.01)


def test_blocking_copies_are_found(report_of):
    trace = Trace()
    for at in range(0, 100, 10):
        trace.step(at, at + 10)
        trace.operator("aten::copy_", at, at + 6)
        copy = trace.call("cudaMemcpyAsync", at + 0.1, at + 5.8)
        trace.work("Memcpy HtoD (Pageable -> Device)", at + 3, at + 5.8, copy, category="gpu_memcpy", bytes=1 << 24)
        trace.call("cudaStreamSynchronize", at + 5.8, at + 5.9)
        launch(trace, at + 6, 0.1, 3.8)
    found = report_of(trace).findings[0]
    assert found.cause == "transfer" and "non_blocking=True" in found.fix


def test_gaps_before_queued_work_are_not_blamed_on_the_host(report_of):
    trace = Trace()
    trace.step(0, 100)
    for number in range(20):
        trace.operator("aten::add", 5 * number, 5 * number + 5)
        trace.kernel(ADD, 0.02 * (number + 1), 5 * number + 4, 5 * number + 5)
    (found,) = report_of(trace).findings
    assert found.cause == "unexplained" and any("not the host's doing" in line for line in found.evidence)


def test_a_pause_in_the_first_step_is_warmup(report_of):
    report = report_of(small_kernels(first_pause=2000))
    assert causes(report.findings) == ["warmup"]
    assert report.findings[0].where.function == "aten::cudnn_convolution"


def test_exposed_collectives_are_communication(report_of):
    trace = Trace()
    for at in (0, 100):
        trace.step(at, at + 100)
        launch(trace, at, 0.1, 39.9)
        trace.kernel(NCCL, at + 1, at + 40, at + 100, stream=20)
    assert causes(report_of(trace).findings) == ["communication"]


@pytest.mark.parametrize(("mark", "advice"), [("Distributed", "broadcast_buffers"), ("FullySharded", "fewer ranks")])
def test_advice_on_collectives_fits_the_wrapper(report_of, mark, advice):
    trace = Trace()
    trace.step(0, 100)
    trace.mark(f"{mark}DataParallel.forward", 0, 100)
    launch(trace, 0, 0.1, 39.9)
    trace.operator("c10d::broadcast_", 1, 2)
    trace.kernel(NCCL, 1.5, 40, 100, stream=20)
    found = report_of(trace).findings[0]
    assert advice in found.fix and found.where.function == "c10d::broadcast_"


def test_the_rank_that_computes_longest_is_the_slow_one(tmp_path):
    for rank in range(4):
        trace, busy = Trace(distributedInfo={"rank": rank, "world_size": 4}), 95 if rank == 2 else 50
        for at in (0, 100, 200):
            trace.step(at, at + 100)
            launch(trace, at, 0.1, busy - 0.1)
            trace.kernel(NCCL, at + 1, at + busy, at + 100, stream=20)
        trace.save(tmp_path / f"rank{rank}.json")
    found = unstall.load(tmp_path).report().findings[0]
    assert (found.cause, found.ranks) == ("slow_rank", [2])


@pytest.mark.parametrize(
    ("kernel", "cause"), [(ADD, "unfused_optimizer"), ("multi_tensor_apply_kernel", "launch_bound")]
)
def test_an_optimizer_that_goes_tensor_by_tensor(report_of, kernel, cause):
    trace = Trace()
    trace.step(0, 10)
    trace.mark("Optimizer.step#Adam.step", 0, 10)
    for number in range(100):
        launch(trace, 0.1 * number, 0.07, 0.02, kernel)
    assert causes(report_of(trace).findings) == [cause]


@pytest.mark.parametrize(("major", "advice"), [(6, None), (7, "float16"), (8, "TF32")])
def test_full_fp32_needs_tensor_cores_and_is_only_ever_minor(report_of, major, advice):
    trace = Trace(**card(major))
    trace.step(0, 100)
    launch(trace, 0, 0.1, 99.9, "ampere_sgemm_128x64_nn", "aten::mm")
    trace.call("cudaDeviceSynchronize", 0.2, 100)
    report = report_of(trace)
    assert (report.findings, causes(report.minor)) == ([], ["full_fp32"] * bool(advice))
    assert all(advice in each.fix and "numerics" in each.side_effects[0] for each in report.minor)


def test_whatif_replays_the_launches(tmp_path):
    run = unstall.load(training().save(tmp_path / "trace.json"))
    assert run.whatif(free_loading=True).speedup == approx(1 / 0.6, rel=0.01)
    assert run.whatif(cores=4).speedup is None
    launch_bound = unstall.load(small_kernels().save(tmp_path / "small.json"))
    assert launch_bound.whatif(device_speed=2).speedup == approx(1, abs=0.01)


def updating(launch_ms):
    """A training step launches 100 kernels of 0.02 ms."""
    trace, length = Trace(), 100 * launch_ms
    for start in (0, length, 2 * length):
        trace.step(start, start + length)
        for number in range(100):
            operator = "aten::add" if number < 50 else "AddBackward0"
            launch(trace, start + launch_ms * number, launch_ms - 0.021, 0.02, operator=operator)
    return trace


@pytest.mark.parametrize("untraced_ms", [0.1, 0.05])
def test_our_own_trace_is_corrected_by_the_steps_that_were_not_traced(tmp_path, untraced_ms):
    traced = open_source(updating(0.2).save(tmp_path / "traced.json"))
    run = dataclasses.replace(open_source(updating(untraced_ms).save(tmp_path / "run.json")), traces=lambda: traced)
    (found,), _ = with_own_trace(analyse(run), [])
    assert (found.cause, found.lost_s) == ("launch_bound", approx(300 * (untraced_ms - 0.02) / 1000, rel=0.03))


def test_the_report_shows_the_steps_kernels_and_operators(report_of):
    text = report_of(training()).to_markdown()
    assert all(words in text for words in ("idle in input", "Time by step", "matrix", "ampere", "aten::addmm"))
    assert not any(words in text for words in ("GIL", "What recording cost", "aten::stack:0"))


def test_a_steps_lanes_keep_each_kinds_share_in_few_bars(tmp_path):
    trace = Trace()
    trace.step(0, 500)
    for number in range(5000):
        launch(trace, 0.1 * number, 0.07, 0.025)
    (chart,) = step_timelines(analyse(open_source(trace.save(tmp_path / "t.json"))).lead).charts
    bars = {each["name"]: each["x"] for each in chart.figure["data"]}
    assert sum(bars["compute"]) / sum(bars["idle in forward"]) == approx(1 / 3, rel=0.02)
    assert sum(map(len, bars.values())) < 2500


def test_work_from_before_a_trace_is_no_part_of_a_comparison(tmp_path):
    def saved(earlier_ms):
        trace = Trace()
        trace.work(ADD, -1, earlier_ms, correlation=1)
        for step in range(5):
            trace.step(2 * step, 2 * step + 2)
            trace.operator("AddBackward0", 2 * step, 2 * step + 2)
            trace.kernel(ADD, 2 * step + 0.1, earlier_ms + 20 * step, earlier_ms + 20 * step + 20)
        return trace.save(tmp_path / f"{earlier_ms}.json")

    assert unstall.compare(saved(50), saved(1)).speedup == approx(1)


HOST = [
    ("user_annotation", "ProfilerStep#1"),
    ("user_annotation", "Optimizer.step#SGD.step"),
    ("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"),
    *(("cpu_op", name) for name in ("aten::mm", "aten::item", "MmBackward0")),
    *(("cuda_runtime", name) for name in ("cudaStreamSynchronize", "cudaMalloc")),
]
WORK = ["sgemm", ADD, NCCL, "Memcpy DtoH (Device -> Pageable)", "Memcpy HtoD (Pinned -> Device)"]
ms = st.integers(0, 100)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(HOST), ms, ms), max_size=10),
    st.lists(st.tuples(st.sampled_from(WORK), ms, ms, ms), max_size=14),
)
def test_any_events_give_findings_that_fit_in_the_loop(tmp_path_factory, host, work):
    trace = Trace(**card(8))
    for label, start, length in host:
        trace.add(*label, start, start + length)
    for name, at, delay, length in work:
        is_copy = name.startswith("Memcpy")
        call = trace.call("cudaMemcpyAsync" if is_copy else "cudaLaunchKernel", at, at + 0.01)
        start = at + delay // 10
        trace.work(name, start, start + length / 10, call, category="gpu_memcpy" if is_copy else "kernel")
    try:
        job = analyse(open_source(trace.save(tmp_path_factory.getbasetemp() / "any.json")))
    except UnstallError:
        return
    report = make_report(job)
    run_document(report), step_timelines(job.lead)
    for found in report.findings + report.minor:
        assert 0 < found.lost_s <= report.loop_s * 1.001
        assert found.speedup is None or 0.999 <= found.low <= found.speedup <= found.high
