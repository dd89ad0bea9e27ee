import numpy as np
import pytest

from unstall.analysis.statistics import distribution
from unstall.experiments.bench.advice import advise
from unstall.experiments.bench.modes import Pipeline
from unstall.experiments.bench.results import BenchResult, Data, Mode, Request, Timing
from unstall.experiments.bench.task import time_epochs
from unstall.experiments.harness.loop import Clock
from unstall.report.documents.bench import bench_document
from unstall.report.json import bench_json
from unstall.report.renderers.terminal import to_text


class FakeTime:
    def __init__(self, oversleep_ms=0):
        self.now, self.oversleep = 0.0, oversleep_ms / 1e3

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + self.oversleep


class Batches:
    """Each epoch is a list of fetch times. The last is the wait for the epoch's end."""

    def __init__(self, clock, *epochs):
        self.clock, self.epochs = clock, iter(epochs)

    def __iter__(self):
        *fetches, ending = next(self.epochs)
        for ms in fetches:
            self.clock.now += ms / 1e3
            yield [0] * 4
        self.clock.now += ending / 1e3


def timed(*epochs, warmup=0, oversleep_ms=0):
    clock = FakeTime(oversleep_ms)
    request = Request(epochs=len(epochs) - bool(warmup), warmup=warmup)
    pipeline = Pipeline(Batches(clock, *epochs))
    return time_epochs(pipeline, 10, request, lambda _, batch: len(batch), Clock(clock, clock.sleep))


def test_utilisation_is_weighted_by_time_and_counts_both_ends_of_each_epoch():
    timing = timed([70, 0, 0, 10], [70, 0, 0, 30])
    assert (timing.utilization, timing.samples_per_s) == pytest.approx((60 / 240, 24 / 0.24))
    assert (timing.fetch.min, timing.fetch.max, timing.step.mean) == pytest.approx((0, 70, 10))


def test_warm_up_is_in_neither_samples_nor_time():
    timing = timed([900, 900, 900, 0], [10, 10, 10, 0], warmup=2)
    assert (timing.samples, timing.wall_s) == pytest.approx((12, 0.06))


def test_a_system_that_always_wakes_late_does_not_lower_utilisation():
    assert timed([0, 0, 0], oversleep_ms=2).utilization == pytest.approx(1)


STEPS = (5, 20, 100)
DATA = Data("Rows", True, 10, 80, False, 10, 10**6, True, 1.0)


def mode(name, *utilizations):
    def timing(step_ms, utilization):
        fetch, step = (distribution(np.array([ms])) for ms in (step_ms / utilization - step_ms, step_ms))
        return Timing(
            step_ms, 10, 80, step_ms / utilization / 100, utilization, 8e3 * utilization / step_ms, fetch, step
        )

    return Mode(name, timings=list(map(timing, STEPS, utilizations)), same_data=True)


def test_the_least_change_that_keeps_up_is_recommended_at_each_step_time():
    modes = [
        mode("eager", 0.8, 1, 1),
        mode("lazy", 1 / 3, 2 / 3, 10 / 11),
        mode("prefetch4", 0.5, 0.99, 1),
        mode("prefetch2", 0.5, 0.97, 1),
        mode("cached_later", 0.78, 1, 1),
    ]
    result = BenchResult(Request(STEPS), DATA, 2, modes, advise(DATA, modes, STEPS))
    assert [(each.mode, each.keeps_up) for each in result.advice] == [
        ("cached_later", False),
        ("prefetch2", True),
        ("lazy", True),
    ]
    document = bench_json(result)
    assert [each["keeps_up_from_ms"] for each in document["modes"]] == [20, 100, 20, 20, 20]
    assert document["modes"][1]["slowdown"] == pytest.approx(2.4)
    assert (document["budget"]["decode_ms"], document["budget"]["decoders_needed"]) == pytest.approx((10, 2))
    assert "prefetch2 100% 97% 50% down to 20 ms" in " ".join(to_text(bench_document(result)).split())
