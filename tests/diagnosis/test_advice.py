"""The advice and its figure fit the job."""

import pytest
from support.jobs import READ_LINE, Loading
from support.recordings import Rank, report_of

from unstall.report.documents.run import run_document
from unstall.report.renderers.terminal import to_text
from unstall.store import notes
from unstall.timeline.codes import Activity


def text_of(report):
    return " ".join(to_text(run_document(report, in_full=False)).split())


def with_stack(monkeypatch, line, *frames):
    """Samples at `line` have these frames, the innermost first: each is a file, a function and a line of source."""
    usual = Rank.__base__.stack

    def stack(process, number):
        if number != line:
            return usual(process, number)
        for at, (file, function, source) in enumerate(frames):
            process.writer.note(notes.Frame(900 + at, file, line, function, file == "train.py", source))
        process.writer.note(notes.Stack(999, list(range(900, 900 + len(frames)))))
        return 999

    monkeypatch.setattr(Rank.__base__, "stack", stack)


def test_a_gain_that_is_not_replayed_is_shown_as_a_bound():
    report = report_of(Loading([1] * 100, after_step=lambda rank: rank.spend(10, line=7)).build())
    (found,) = report.findings
    assert (found.is_upper_bound, found.low, found.high) == (True, 1, found.speedup)
    assert found.speedup == pytest.approx(2, rel=0.02)
    assert f"Predicted: at most {found.speedup:.2f}x" in text_of(report)


def test_a_short_loop_that_waits_is_too_short_to_judge():
    text = text_of(report_of(Loading([8] * 5, step_ms=3, workers=0).build()))
    assert ("too short to judge" in text, "No finding" in text) == (True, False)
    assert "No finding" in text_of(report_of(Loading([0.1] * 5, step_ms=30).build()))


@pytest.mark.parametrize(
    ("on_cpu", "source", "is_advised"),
    [(False, "file.read()", True), (True, "decode(row)", False), (False, "read(np.random.choice(files))", False)],
)
def test_prefetch_is_advised_only_where_a_thread_can_run_ahead(monkeypatch, on_cpu, source, is_advised):
    with_stack(monkeypatch, READ_LINE, ("train.py", "batches", source))
    (found,) = report_of(
        Loading([9] * 60, workers=0, on_cpu=on_cpu, settings={"is_dataloader": False}).build()
    ).findings
    assert (found.cause, "Prefetch" in found.fix) == ("no_workers", is_advised)


@pytest.mark.parametrize(("function", "is_advised"), [("linear", True), ("dropout", False)])
def test_prefetch_across_epochs_is_not_advised_if_steps_draw_random_numbers(monkeypatch, function, is_advised):
    with_stack(monkeypatch, 7, ("/site-packages/torch/nn/functional.py", function, ""))
    loading = Loading([40] * 4, workers=4, epochs=20, persistent=True)
    loading.after_step = lambda rank: rank.do(Activity.BACKWARD, 5, line=7)
    found = report_of(loading.build()).findings[0]
    assert (found.cause, "Prefetch" in found.fix) == ("epoch_refill", is_advised)


@pytest.mark.parametrize("rows", [32, 127, 128, 512])
@pytest.mark.parametrize(("library", "cause"), [("pandas", "row_overhead"), ("PIL", "no_workers")])
def test_a_costly_row_is_overhead_if_it_is_a_table_lookup_whatever_the_batch_size(monkeypatch, rows, library, cause):
    with_stack(
        monkeypatch, READ_LINE, (f"/site-packages/{library}/core.py", "__getitem__", ""), ("train.py", "get", "")
    )
    loading = Loading(
        [0.1 * rows] * (6000 // rows), step_ms=0.1 * rows, workers=0, on_cpu=True, batch={"samples": rows}
    )
    assert report_of(loading.build()).findings[0].cause == cause


@pytest.mark.parametrize(
    ("tensors", "nbytes", "advice"),
    [(100, 10**6, "Pack each batch"), (8, 50 * 10**6, "Send fewer bytes"), (1, 100, "not Python objects")],
)
def test_a_handoff_gets_the_fix_for_its_largest_part(monkeypatch, tensors, nbytes, advice):
    usual = Rank.next_batch
    monkeypatch.setattr(Rank, "next_batch", lambda rank, epoch, ms=0, **row: usual(rank, epoch, ms + 40, cpu=40, **row))
    rank = Loading([1] * 60, batch={"tensors": tensors, "nbytes": nbytes}).build()
    found = report_of(rank).findings[0]
    assert (found.cause, advice in found.fix) == ("handoff", True)
