"""`unstall.span` and `unstall.count`."""

import asyncio
import inspect
import threading

import pytest
import torch
from support.models import Rows, batches, train
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

import unstall
from unstall.capture.state import counters as recorded_counters


@pytest.fixture
def spend(monkeypatch):
    """Moves the spans' clock, by seconds."""
    now = [0]
    monkeypatch.setattr(recorded_counters, "monotonic_ns", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds * 10**9)


def spans_of(run):
    return {span.name: (span.calls, round(span.total_s), round(span.own_s)) for span in run.summary.spans}


def test_nested_recursive_and_failing_spans(recorded, spend):
    @unstall.span("walk")
    def walk(depth):
        spend(1)
        return depth and walk(depth - 1)

    with recorded() as run:
        train(batches(2))
        with pytest.raises(KeyError), unstall.span("outer"):
            spend(5)
            walk(2)
            raise KeyError
    assert spans_of(run) == {"outer": (1, 8, 5), "walk": (3, 3, 3)}
    assert walk.__name__ == "walk"


def test_generators_and_coroutines_are_timed_while_they_run(recorded, spend):
    @unstall.span("items")
    def items():
        try:
            while True:
                spend(1)
                yield 1
        except KeyError:
            return "done"

    @unstall.span("waits")
    async def waits():
        await asyncio.sleep(0)
        spend(3)
        return 7

    with recorded() as run:
        train(batches(2))
        generator = items()
        for _ in range(2):
            next(generator)
            spend(10)
        with pytest.raises(StopIteration, match="done"):
            generator.throw(KeyError())
        assert asyncio.run(waits()) == 7
    assert spans_of(run) == {"items": (3, 2, 2), "waits": (1, 3, 3)}
    assert inspect.iscoroutinefunction(waits)


class Counted(Rows):
    @unstall.span("decode")
    def __getitem__(self, index):
        unstall.count("rows")
        return super().__getitem__(index)


def test_threads_and_workers_add_up(recorded):
    def count_on():
        for _ in range(2000):
            with unstall.span("decode"):
                unstall.count("halves", 0.5)

    with recorded() as run:
        unstall.count("rows", 100)
        threads = [threading.Thread(target=count_on) for _ in range(3)]
        train(DataLoader(Counted(8), batch_size=2, num_workers=2))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert run.summary.counts == {"halves": 3000, "rows": 108}
    assert {(span.in_workers, span.calls) for span in run.summary.spans} == {(True, 8), (False, 6000)}
    assert "decode (in workers)" in str(run.summary)


def test_endless_names_are_pooled(recorded, monkeypatch):
    monkeypatch.setattr(recorded_counters, "MAX_NAMES", 2)
    with recorded() as run:
        train(batches(2))
        for number in range(5):
            unstall.count(f"n{number}")
    assert run.summary.counts == {"n0": 1, "n1": 1, recorded_counters.OVERFLOW: 3}


def test_a_bad_count_stops_only_counts(tmp_path, capfd):
    with unstall.record(tmp_path) as run:
        unstall.count("rows", "many")
        with unstall.span("training"):
            train(batches(2))
    assert "'rows' takes a number" in capfd.readouterr().err
    assert [span.name for span in run.report().spans] == ["training"]


def test_a_decorator_with_no_name_is_refused():
    with pytest.raises(TypeError, match="takes a name"):
        unstall.span(lambda: None)


@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_code_is_compiled_as_without_them(recorded, breaks):
    @unstall.span("inner")
    def inner(x):
        return x.sin()

    def function(x):
        with unstall.span("outer"):
            x = inner(x) + 1
            if breaks:
                torch._dynamo.graph_break()
            unstall.count("calls")
            unstall.tag("kind")
            unstall.step()
            return x * 2

    torch._dynamo.reset()
    counters.clear()
    with recorded():
        train(batches(2))
        compiled = torch.compile(function, backend="eager", fullgraph=not breaks)
        for _ in range(2):
            assert compiled(torch.zeros(1)).item() == 2
    assert counters["stats"]["unique_graphs"] == 1 + breaks
    assert counters["stats"]["calls_captured"] == 3
