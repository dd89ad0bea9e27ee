"""Where a device's time went, and whose doing each gap was."""

import pytest
from pytest import approx
from support.traces import NCCL, Trace, training

from unstall.analysis.devices.calls import idle_profile
from unstall.analysis.job import analyse
from unstall.analysis.loop.idle import lost_to_host
from unstall.sources.opening import open_source
from unstall.timeline.codes import Category


def ms(seconds):
    return {name: round(each * 1000, 2) for name, each in seconds.items() if each > 1e-6}


def one_step(length=100):
    trace = Trace()
    trace.step(0, length)
    return trace


@pytest.mark.parametrize("era", ["today", "2021", "rocm"])
def test_idle_time_goes_to_what_the_host_was_doing(report_of, era):
    trace = training().as_in_2021() if era == "2021" else training()
    report = report_of(trace.text().replace("cudaLaunch", "hipLaunch" if era == "rocm" else "cudaLaunch").encode())
    (device,) = report.devices
    assert (report.train_steps, report.updates, report.pulls, report.complete) == (3, 3, 3, True)
    assert (device.name, device.idle_share) == ("rocm" if era == "rocm" else "cuda", approx(0.59))
    assert ms(device.idle_by_host) == {"input": 120, "forward": 6, "backward": 9, "optimizer": 12, "other": 30}
    assert ms(report.lost) == ms(device.idle_by_host)


def test_a_gap_before_work_that_was_already_queued_is_not_the_hosts(report_of, tmp_path):
    trace = one_step()
    trace.kernel("first", 1, 1, 10)
    trace.kernel("held_back", 2, 50, 60)
    trace.kernel("late_and_held_back", 70, 90, 100)
    (device,) = report_of(trace).devices
    assert (sum(device.idle_by_host.values()), device.idle_queued_s) == approx((0.011, 0.060))
    rank = analyse(open_source(trace.save(tmp_path / "t.json"))).lead
    assert (rank.lost_s, lost_to_host(rank.spans, rank.timeline).sum()) == approx((0.071, 0.011))


@pytest.mark.parametrize("missing", ["launch", "kernel"])
def test_a_gap_beside_a_missing_event_is_not_the_hosts(report_of, missing):
    trace = one_step()
    trace.kernel("first", 0.01, 0.01, 10)
    if missing == "launch":
        trace.work("unlinked", 60, 100, correlation=101)
    else:
        trace.call("cudaLaunchKernel", 5, 6)
        trace.kernel("next", 60, 60, 100)
    (device,) = report_of(trace).devices
    assert device.idle_unknown_s == approx(0.05)
    assert sum(device.idle_by_host.values()) < 1e-4


def test_steps_whose_device_events_were_dropped_are_not_idle(report_of):
    trace = training(2)
    trace.training_step(200)
    trace.events = [each for each in trace.events if each["args"].get("correlation", 0) < 106]
    report = report_of(trace)
    assert (report.devices[0].unrecorded_s, report.devices[0].idle_share) == approx((0.1, 0.59))
    assert report.lost_s == approx(0.118)
    assert any("events are missing for" in note for note in report.notes)


def test_the_window_takes_in_queued_work_and_steps_leave_out_earlier_work(report_of):
    trace = Trace()
    trace.work("earlier", -5, 30, correlation=1)
    for step in range(2):
        trace.step(2 * step, 2 * step + 2)
        trace.kernel("long", 2 * step + 1, 30 + 100 * step, 130 + 100 * step)
    trace.step(4, 4.1)
    report = report_of(trace)
    (device,) = report.devices
    assert (report.steps, report.loop_s, device.idle_share, device.earlier_work_s) == approx((2, 0.23, 0, 0.03))
    assert [(step.host_ms, step.device_ms) for step in device.profile.by_step] == [approx((2, 100))] * 2


def test_communication_and_copies_are_exposed_only_where_nothing_overlaps_them(report_of):
    trace = one_step()
    trace.kernel("compute", 0.01, 0.01, 40)
    trace.kernel(NCCL, 1, 30, 70, stream=8)
    trace.kernel(NCCL, 2, 50, 80, stream=9)
    copy = trace.call("cudaMemcpyAsync", 3, 4)
    trace.work("Memcpy HtoD (Pinned -> Device)", 75, 100, copy, 10, "gpu_memcpy", bytes=64)
    report = report_of(trace)
    (device,) = report.devices
    assert (device.compute_s, device.exposed_communication_s, device.exposed_copy_s) == approx((0.04, 0.04, 0.02), 1e-3)
    assert report.lost["peers"] == approx(0.04)
    assert (device.transfers.bytes, device.transfers.pinned, device.transfers.non_blocking) == (64, 1, 1)


def test_a_copy_to_the_host_with_its_sync_is_one_sync_at_the_users_function(report_of):
    trace = one_step()
    trace.add("python_function", "train.py(12): log", 1, 60)
    trace.add("python_function", "torch/_tensor.py(99): __float__", 2, 59)
    trace.kernel("compute", 0.5, 0.5, 50)
    trace.operator("aten::_local_scalar_dense", 10, 52)
    copy = trace.call("cudaMemcpyAsync", 11, 12)
    trace.work("Memcpy DtoH (Device -> Pinned)", 50, 51, copy, category="gpu_memcpy")
    trace.call("cudaStreamSynchronize", 12, 51.5)
    syncs = report_of(trace).devices[0].syncs
    where = syncs.sites[0].where
    assert (syncs.count, syncs.host_s) == (1, approx(0.0405))
    assert (where.file, where.line, where.function) == ("train.py", 12, "log")


def test_kernels_and_operators_are_totalled_by_name_and_kind(report_of):
    trace = training(1)
    trace.operator("aten::cudnn_convolution", 92, 94)
    trace.kernel("some_gemm", 93, 93, 93.005)
    profile = report_of(trace).devices[0].profile
    assert ms(profile.by_kind) == approx({"matrix": 35, "elementwise": 6, "convolution": 0.005}, abs=0.006)
    assert (profile.kernel_count, profile.short_kernel_share, profile.full_fp32_s) == approx((4, 0.25, 0.018))
    assert (profile.kernels[0].name, profile.kernels[0].kind) == ("ampere_sgemm_128x64_nn", "matrix")
    times = {each.name: (each.host_s, each.device_s) for each in profile.operators}
    assert (times["aten::addmm"], times["aten::linear"]) == (approx((0.018, 0.018)), approx((0.002, 0)))


def test_idle_time_is_found_in_the_innermost_call_of_whichever_thread_works(tmp_path):
    trace = training(1)
    trace.add("python_function", "<built-in method run_backward of torch._C._EngineBase object at 0x7f>", 60, 80)
    rank = analyse(open_source(trace.save(tmp_path / "t.json"))).lead
    found = {
        hot.where.function: hot.lost_s for hot in idle_profile(rank, Category.forward, Category.backward).hottest()
    }
    assert ms(found) == {"aten::linear": 1, "aten::addmm": 1, "autograd::engine::evaluate_function: AddmmBackward0": 3}


def test_with_no_step_marks_each_update_ends_a_step(report_of):
    trace = training()
    trace.events = [each for each in trace.events if not each["name"].startswith("ProfilerStep")]
    report = report_of(trace)
    assert (report.train_steps, report.loop_s) == approx((3, 0.248))


def test_an_update_with_a_closure_does_not_hide_its_passes(report_of):
    trace = training(1)
    trace.mark("Optimizer.step#Wrapper.step", 40, 90)
    assert ms(report_of(trace).ledger) == {"input": 40, "forward": 20, "backward": 20, "optimizer": 10, "other": 10}


def test_each_device_of_a_process_is_reported(report_of):
    trace = one_step()
    trace.kernel("a", 0.01, 0.01, 100)
    trace.device = 1
    trace.kernel("b", 50, 50, 100)
    assert {each.index: round(each.idle_share, 2) for each in report_of(trace).devices} == {0: 0, 1: 0.5}
