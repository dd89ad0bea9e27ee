"""Properties of the parser, on generated text."""

import contextlib
import json

from hypothesis import given, settings
from hypothesis import strategies as st
from support.traces import training

from unstall.analysis.job import analyse
from unstall.analysis.summary import summarise
from unstall.errors import UnstallError
from unstall.sources.traces.events import read_trace
from unstall.sources.traces.parser import Parser
from unstall.sources.traces.source import part_of
from unstall.timeline.facts import Placement
from unstall.timeline.model import Source

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
fragments = st.sampled_from(['"', "}", "]", "}, {", '}, {"', "é", "\n", " ", "a", "\\d"])
names = st.lists(st.lists(fragments, max_size=4).map("".join), min_size=1, max_size=6)
sizes = st.integers(1, 400)


def text_of(written_names):
    event = '{"ph": "X", "cat": "cpu_op", "name": %s, "pid": 1, "ts": %d, "args": {"a": [{"b": 1}, {"c": 2}]}}'
    events = ",\n".join(event % (name, number) for number, name in enumerate(written_names))
    return f'{{"traceEvents": [{events}], "baseTimeNanoseconds": 5}}'.encode()


def parse(data, size):
    parser, pieces = Parser("t"), (data[at : at + size] for at in range(0, len(data), size))
    return [event.name for batch in parser.batches(pieces) for event in batch], parser


@seeded
@given(names, sizes)
def test_valid_json_is_read_whole_wherever_the_pieces_end(names, size):
    found, parser = parse(text_of(json.dumps(name, ensure_ascii=False) for name in names), size)
    assert (found, parser.is_cut, parser.unreadable, parser.header) == (names, False, 0, {"baseTimeNanoseconds": 5})


@seeded
@given(names, sizes)
def test_names_that_torch_did_not_escape_are_read_as_they_were(names, size):
    found, parser = parse(text_of(f'"{name}"' for name in names), size)
    assert (found, parser.is_cut, parser.unreadable) == (names, False, 0)


@seeded
@given(names, sizes, st.data())
def test_a_cut_gives_the_events_before_it(names, size, data):
    text = text_of(map(json.dumps, names))
    cut = data.draw(st.integers(text.index(b"[") + 1, text.rindex(b"]")))
    found, parser = parse(text[:cut], size)
    assert (found, parser.is_cut) == (names[: text[:cut].count(b"2}]}}")], True)


@seeded
@given(st.lists(st.tuples(st.integers(0, 25), st.sampled_from(["ts", "dur", "tid", "pid", "cat"]), st.integers(0, 25))))
def test_whatever_the_events_the_devices_time_adds_up(swaps):
    trace = training(2)
    for one, key, other in swaps:
        trace.events[one % len(trace.events)][key] = trace.events[other % len(trace.events)][key]
    with contextlib.suppress(UnstallError):
        part = part_of(read_trace("t", [trace.text().encode()]), Placement(0, 1))
        job = analyse(Source("t", [lambda: part]))
        loops = {rank.number: rank.loop_s for rank in job.ranks}
        for device in summarise(job).devices:
            if device.idle_s is not None:
                busy = device.compute_s + device.exposed_communication_s + device.exposed_copy_s
                assert abs(busy + device.idle_s + (device.unrecorded_s or 0) - loops[device.rank]) < 1e-6
