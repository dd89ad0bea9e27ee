"""`compare` goes by wall time for the same training work."""

import itertools

import pytest
import torch
from support.cli import unstall as command
from support.recordings import Rank, job_of, save

import unstall
from unstall.results.compare import compare
from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Outcome


def ranks_of(
    samples=1600, batch=8, ms=1.0, evaluate=0, save_ms=0, accumulate=1, ranks=1, warmup_ms=0, source="loader", length=4
):
    """A sample takes `ms` and an update 2 ms. The job evaluates and saves four times."""

    def take(rank, epoch):
        if source == "loader":
            row = {"samples": batch, "tokens": batch * length, "seq": next(seqs[epoch])}
            rank.add(tables.BATCHES, in_process=True, generation=epoch, start=rank.now, end=rank.now, **row)
            rank.next_batch(epoch)

    def iterate(rank, loader):
        epoch = rank.iterate(loader) if source == "loader" else None
        seqs[epoch] = itertools.count()
        return epoch

    built = [Rank(100 + index) for index in range(ranks)]
    for index, rank in enumerate(built):
        seqs, steps = {}, samples // batch // ranks
        rank.writer.note(facts.Placement(index, ranks))
        rank.loader("Train", 0)
        rank.loader("Test", 1)
        epoch = iterate(rank, 0)
        for step in range(1, steps + 1):
            take(rank, epoch)
            rank.begin_step()
            if source == "tensors":
                rank.add(tables.INPUTS, time=rank.now, rows=batch, elements=batch * length)
            rank.do(Activity.FORWARD, batch * ms / 2 + warmup_ms * (step == 1))
            rank.do(Activity.BACKWARD, batch * ms / 2)
            if step % accumulate == 0:
                rank.do(Activity.UPDATE, 2)
            if step % (steps // 4) == 0:
                rank.do(Activity.CHECKPOINT, save_ms)
                testing = iterate(rank, 1) if evaluate else None
                for _ in range(evaluate):
                    take(rank, testing)
                    rank.begin_step(evaluating=True)
                    rank.do(Activity.FORWARD, 1)
                if evaluate and source == "loader":
                    rank.next_batch(testing, outcome=Outcome.END)
    return built


def compared(before, after, **both):
    return compare(*([job_of(*ranks_of(**both, **side))] for side in (before, after)))


@pytest.mark.parametrize("source", ["loader", "tensors"])
@pytest.mark.parametrize(
    ("before", "after", "speedup"),
    [
        ({"evaluate": 400}, {"evaluate": 5}, 3600 / 2020),
        ({"save_ms": 300}, {}, 2900 / 2000),
        ({}, {"batch": 32}, 2000 / 1700),
        ({}, {"batch": 32, "samples": 6400}, 2000 / 1700),
        ({"batch": 4, "accumulate": 8, "ms": 1.3}, {"batch": 32}, 2180 / 1700),
        ({}, {"ranks": 2, "ms": 1.25}, 2000 / 1200),
        ({"warmup_ms": 500, "samples": 6400}, {"warmup_ms": 500, "ms": 0.5}, 2500 / 1700),
    ],
    ids=["evaluation", "checkpoints", "batch", "batch, same steps", "accumulation", "ranks", "steps"],
)
def test_less_time_for_the_same_training_is_faster_and_more_is_slower(source, before, after, speedup):
    result = compared(before, after, source=source)
    assert (result.verdict, result.unit, result.speedup) == ("faster", "sample", pytest.approx(speedup, rel=0.01))
    assert compared(after, before, source=source).is_slower_than(0.1)


@pytest.mark.parametrize("source", ["loader", "tensors", "unseen"])
def test_a_slow_start_does_not_count_against_the_shorter_run(source):
    result = compared({"samples": 12800}, {}, warmup_ms=3000, source=source)
    assert (result.verdict, result.speedup) == ("same", pytest.approx(1, abs=0.01))


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        ({"source": "unseen"}, {"source": "unseen", "batch": 32}, "batch_size"),
        ({}, {"length": 16, "ms": 2}, "sample_size"),
        ({"source": "tensors"}, {"source": "tensors", "length": 16, "ms": 2}, "sample_size"),
        ({"samples": 12800, "save_ms": 3000}, {"ms": 1.3}, "length"),
    ],
)
def test_work_that_cannot_be_matched_gets_no_verdict(before, after, why):
    result = compared(before, after)
    assert (result.verdict, result.unmatched, result.is_slower_than(0)) == ("inconclusive", why, False)
    assert result.low < 1 < result.high


def test_the_parts_of_one_model_share_their_samples():
    parts = ranks_of(samples=3200, ranks=2, ms=1.5)
    for number, rank in enumerate(parts):
        rank.writer.note(notes.DataParallelGroup(number))
    result = compare([job_of(*ranks_of())], [job_of(*parts)])
    assert (result.verdict, result.after.work) == ("slower", 1600)


def test_ranks_whose_files_are_missing_trained_too():
    both, first = (job_of(*ranks_of(ranks=2)[:count]) for count in (2, 1))
    assert compare([both], [first]).speedup == pytest.approx(1)


def test_the_gate_says_when_it_cannot_be_applied(tmp_path):
    for name, batch in {"old": 8, "new": 32}.items():
        save(tmp_path / name, *ranks_of(batch=batch, source="unseen"))
    done = command("compare", "--fail-slower-than", 10, "old", "new", cwd=tmp_path)
    assert (done.returncode, "cannot be matched" in done.stdout, "not applied" in done.stderr) == (0, True, True)


def by_hand(model, rows):
    for _ in range(6):
        model(torch.ones(rows, 2)).sum().backward()


def summed_losses(model, rows):
    for _ in range(6):
        sum(model(input=torch.ones(rows // 2, 2)).sum() for _ in range(2)).backward()


def through_two_modules(model, rows):
    head = torch.nn.Linear(2, 2)
    for _ in range(6):
        head(model(torch.ones(rows, 2))).sum().backward()


def cycled(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in itertools.islice(itertools.cycle(torch.utils.data.DataLoader(torch.ones(2 * rows, 2), rows)), 6):
        model(batch).sum().backward()
        optimizer.step()


def evaluated_with_gradients_on(model, rows):
    loader = torch.utils.data.DataLoader(torch.ones(3 * rows, 2), rows)
    for _ in range(2):
        for batch in loader:
            model(batch).sum().backward()
        for batch in loader:
            model(batch)


def only_evaluation_has_a_loader(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        model(torch.ones(rows, 2)).sum().backward()
        optimizer.step()
        if step % 2:
            with torch.no_grad():
                for number, batch in enumerate(torch.utils.data.DataLoader(torch.ones(500, 2), 50)):
                    if number == 3:
                        break
                    model(batch)


@pytest.mark.parametrize(
    "loop",
    [by_hand, summed_losses, through_two_modules, cycled, evaluated_with_gradients_on, only_evaluation_has_a_loader],
)
def test_the_samples_that_a_real_loop_trained_on_are_counted(tmp_path, loop):
    with unstall.record(tmp_path / "run") as run:
        loop(torch.nn.Linear(2, 2), 10)
    result = unstall.compare(run.path, run.path)
    assert (result.unit, result.before.work) == ("sample", 60)
