"""Counts as people give them, an owner for every lost second, and the causes of the job as a whole."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import INIT_LINE, Loading, add_monitor
from support.recordings import Rank, at, report_of

from unstall.diagnosis.thresholds import MINOR_SHARE, SMALLEST_LOSS_S
from unstall.report.documents.run import run_document
from unstall.report.renderers.terminal import to_text
from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Outcome


def causes(report):
    return [found.cause for found in report.findings]


def text_of(report):
    return to_text(run_document(report, in_full=False))


def infer(rank, steps, in_eval_mode=True, stack=None, between=lambda: None):
    rank.add(tables.INFERENCE_CALLS, time=rank.now, stack=stack or rank.stack(50), in_eval_mode=in_eval_mode)
    for _ in range(steps):
        rank.begin_step(evaluating=True)
        rank.do(Activity.FORWARD, 10)
        between()


def alternating(eval_steps, rounds=10, **options):
    rank = Rank()
    for _ in range(rounds):
        for _ in range(10):
            rank.step(10)
        infer(rank, eval_steps, **options)
    return rank


def library_stack(rank, file, function):
    rank.writer.note(notes.Frame(900, file, 1, function, False))
    rank.writer.note(notes.Stack(901, [900]))
    return 901


def test_the_headline_counts_training_steps_updates_and_the_training_loaders_epochs():
    rank = Rank()
    rank.loader("Train", 0)
    rank.loader("HeldOut", 1)
    for _ in range(3):
        epoch = rank.iterate(0)
        for number in range(8):
            rank.next_batch(epoch)
            rank.begin_step()
            rank.do(Activity.FORWARD, 4)
            rank.do(Activity.BACKWARD, 6)
            if number % 2:
                rank.do(Activity.UPDATE, 0.01)
        for _ in range(2):
            held_out = rank.iterate(1)
            for _ in range(20):
                rank.next_batch(held_out)
                rank.begin_step(evaluating=True)
                rank.do(Activity.FORWARD, 4)
    report = report_of(rank)
    assert (report.train_steps, report.eval_steps, report.epochs) == (24, 120, 3)
    assert (report.update_ms, report.steps_per_s) == pytest.approx((20, 24 / report.loop_s), rel=0.01)
    assert "(24 training steps, 12 updates, 3 epochs, 20.0 ms an update, 1 rank)" in text_of(report)
    assert causes(report) == ["evaluation"]


def test_processes_that_train_side_by_side_all_count():
    loading = Loading([1] * 20, workers=0, fingerprint=lambda _, seq: seq + 1)
    report = report_of(loading.build(100), replace(loading, batch_ms=[1] * 22).build(200))
    assert (report.ranks, report.train_steps, report.updates, report.complete) == (2, 42, 42, True)
    assert report.hazards == []


def test_processes_that_train_one_after_the_other_are_not_one_job():
    first, second = Rank(100), Rank(200)
    second.now += 5000
    for rank in [first] * 20 + [second] * 10:
        rank.step()
    report = report_of(first, second)
    assert (report.ranks, report.train_steps) == (1, 20)


def test_evaluation_is_needless_work_and_no_waiting():
    report = report_of(alternating(20))
    (found,) = report.findings
    assert (found.cause, found.where.line, report.waiting_share) == ("evaluation", 50, 0)
    assert (found.lost_s, found.speedup, report.evaluation_s) == pytest.approx((1.8, 3 / 1.2, 2))
    assert "10 times less often" in found.fix


def test_evaluation_is_a_finding_only_if_half_as_often_would_save_a_tenth():
    assert [causes(report_of(alternating(steps))) for steps in (2, 3)] == [[], ["evaluation"]]
    assert causes(report_of(alternating(50, rounds=1))) == []


def test_acting_is_no_evaluation():
    assert report_of(alternating(20, in_eval_mode=False)).evaluation_s == 0
    rank = Rank()
    stack = library_stack(rank, "/site-packages/agent.py", "collect_rollouts")
    for _ in range(5):
        infer(rank, 20, stack=stack)
        rank.step()
    assert causes(report_of(rank)) == []


@pytest.mark.parametrize(("package", "names"), [("transformers", "eval_steps"), ("lightning", "val_check_interval")])
def test_evaluating_less_is_advised_in_the_frameworks_terms(package, names):
    rank = Rank()
    stack = library_stack(rank, f"/site-packages/{package}/trainer.py", "evaluation_loop")
    for _ in range(5):
        rank.step(100)
        infer(rank, 20, stack=stack)
    assert names in report_of(rank).findings[0].fix


def test_a_rank_that_evaluates_alone_is_not_a_slow_rank():
    ranks = Rank(100), Rank(200)
    for number, rank in enumerate(ranks):
        rank.writer.note(facts.Placement(number, 2, in_group=True))
        for _ in range(3):
            for _ in range(20):
                rank.step(10)
            infer(rank, 40) if number else rank.do(Activity.COLLECTIVE, 400)
        rank.step(10)
    (found,) = report_of(*ranks).findings
    assert (found.cause, found.ranks, found.lost_s) == ("evaluation", [1], pytest.approx(0.6))
    assert "all ranks" in found.fix


def test_what_is_paid_once_comes_after_what_recurs():
    report = report_of(Loading([1] * 100, boot_ms=3000, after_step=lambda rank: rank.spend(10, line=7)).build())
    assert [(found.cause, found.where.line) for found in report.findings] == [("loop_code", 7), ("warmup", INIT_LINE)]
    assert report.findings[1].lost_s == pytest.approx(3, rel=0.02)


def test_a_short_warmup_is_minor_however_short_the_run():
    report = report_of(Loading([1] * 20, boot_ms=500).build())
    assert (causes(report), [found.cause for found in report.minor]) == ([], ["warmup"])


@pytest.mark.parametrize(("slow_steps", "cause"), [({0}, "warmup"), ({0, 20, 40}, "loop_code")])
def test_loop_code_that_is_slow_only_at_first_is_warmup(slow_steps, cause):
    rank = Rank()
    for number in range(50):
        rank.step(10)
        rank.spend(2000 * (number in slow_steps), line=7)
    assert [(found.cause, found.where.line) for found in report_of(rank).findings] == [(cause, 7)]


def test_setting_up_after_iter_is_start_up():
    rank = Rank()
    rank.loader()
    epoch = rank.iterate()
    rank.spend(2000, line=7)
    for _ in range(20):
        rank.next_batch(epoch)
        rank.step(10)
    report = report_of(rank)
    assert (report.loop_s, report.findings, report.epochs) == (pytest.approx(0.2, abs=0.01), [], 1)


def test_a_wait_for_workers_that_left_no_record_is_input():
    rank = Loading([60] * 50).build()
    rank.others.clear()
    report = report_of(rank)
    assert (causes(report), report.findings[0].loader) == (["input"], "Rows")
    assert report.findings[0].lost_s == pytest.approx(report.lost_s, rel=0.1)


def reading(pattern, stack_line=2):
    """i: iter(), n: a batch, s: a step, e: the end of the epoch."""
    rank = Rank()
    rank.loader()
    for letter in pattern:
        if letter == "i":
            epoch = rank.iterate(stack=rank.stack(stack_line))
        elif letter == "s":
            rank.step(100)
        else:
            rank.next_batch(epoch, 5, outcome=Outcome.END if letter == "e" else Outcome.BATCH)
    return report_of(rank)


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("i" + "n" * 200 + "ns" * 20, 200),
        ("i" + "n" * 150 + "ei" + "n" * 50 + "nnnnssss" * 5, 200),
        ("i" + "n" * 200 + "ei" + "ns" * 20, 0),  # a pass for the data's statistics
        ("i" + "n" * 60 + "ns" * 5 + "e" + "s" * 60, 0),  # a buffer
        ("i" + ("n" * 60 + "s" * 60) * 2, 0),  # accumulation
    ],
    ids=range(5),
)
def test_only_batches_dropped_on_the_way_to_a_position_are_skipped(pattern, skipped):
    report = reading(pattern)
    lost = sum(found.lost_s for found in report.findings + report.minor if found.cause == "skipped_batches")
    assert lost == pytest.approx(skipped * 0.005, rel=0.02)


@pytest.mark.parametrize(
    ("pattern", "is_replayed"),
    [
        ("i" + "ns" * 20 + "e" + "s" * 40, True),
        (("i" + "ns" * 20 + "e") * 3, False),
        ("i" + "n" * 20 + "e" + "s" * 60, False),  # list(loader)
        ("i" + "n" * 16 + "s" * 16 + "n" * 12 + "e" + "s" * 12, False),  # read ahead
    ],
    ids=range(4),
)
def test_steps_that_go_on_after_the_loader_ran_out_replay_its_batches(pattern, is_replayed):
    assert [hazard.cause for hazard in reading(pattern).hazards] == ["replayed_data"] * is_replayed


def test_workers_that_grow_while_they_start_do_not_leak():
    rank = Loading([1] * 100, boot_ms=20_000).build()
    monitor = add_monitor(rank)
    for time in range(1000, 22_000, 100):
        monitor.add(tables.PROCESSES, time=time, pid=101, private=min(time, 21_000) * 10**5, anonymous=-1)
    assert report_of(rank).hazards == []


def test_what_no_cause_explains_is_a_finding_with_its_line_and_the_next_command():
    rank = Loading([1] * 50, after_step=lambda rank: rank.spend(20, line=7)).build()
    rank.writer.note(facts.Problem("collectives", "ValueError"))
    (found,) = report_of(rank).findings
    assert (found.cause, found.where.line, found.lost_s) == ("unexplained", 7, pytest.approx(1, rel=0.03))
    assert "unstall run --trace" in found.fix


WAITS = [Activity.OTHER, Activity.CHECKPOINT, Activity.COMPILE, Activity.COLLECTIVE, Activity.SYNC, Activity.TRANSFER]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.builds(
        Loading,
        batch_ms=st.lists(st.sampled_from([0.5, 3, 40, 300]), min_size=1, max_size=25),
        workers=st.integers(0, 3),
        epochs=st.integers(1, 4),
        persistent=st.booleans(),
        boot_ms=st.sampled_from([0, 400, 3000]),
        on_cpu=st.booleans(),
        settings=st.fixed_dictionaries({"iterable": st.booleans(), "shards_itself": st.booleans()}),
    ),
    st.lists(st.tuples(st.sampled_from(WAITS), st.sampled_from([1, 30])), max_size=3),
    st.sampled_from([None, "stacks", "loader", "fetch", "backward", "collectives"]),
    st.booleans(),
)
def test_findings_minor_findings_and_a_small_rest_add_up_to_the_lost_time(loading, waits, failed_hook, has_workers):
    rank = replace(loading, after_step=lambda rank: [rank.do(*wait, line=7) for wait in waits]).build()
    if failed_hook:
        rank.writer.note(facts.Problem(failed_hook, "ValueError"))
    if not has_workers:
        rank.others.clear()
    report = report_of(rank)
    rest = report.lost_s - sum(found.lost_s for found in report.findings + report.minor)
    assert -1e-6 <= rest <= 3 * max(SMALLEST_LOSS_S, MINOR_SHARE * report.loop_s)


def test_a_healthy_verdict_gives_the_phases_the_hottest_line_and_the_next_command():
    rank = Loading([0.1] * 100, step_ms=100, after_step=lambda rank: rank.spend(1, line=7)).build()
    add_monitor(rank).writer.note(facts.Launch(["./train.sh"], []))
    text = text_of(report_of(rank))
    assert "forward 40%, backward 49%, optimizer 10%" in text
    assert "1% waits at train.py:7" in text
    assert "unstall run --layers -- ./train.sh" in text


@pytest.mark.parametrize(("steps", "is_shown"), [(20, True), (300, False)])
def test_start_up_and_shutdown_have_lines_and_are_shown_from_a_fifth_of_the_wall_time(steps, is_shown):
    rank = Rank()
    rank.spend(3000, line=3)
    rank.spend(1000, line=4)
    for _ in range(steps):
        rank.step(100)
    rank.spend(2000, line=9)
    monitor = add_monitor(rank)
    monitor.writer.note(facts.Launch(["./train.sh"], []))
    monitor.writer.note(notes.Exit(0, at(rank.now)))
    report = report_of(rank)
    lines = [(each.where.line, round(each.time_s, 1)) for each in report.startup + report.shutdown]
    assert lines == [(3, 3), (4, 1), (9, 2)]
    assert ("Start-up took 5.00 s more, 3.00 s of it at train.py:3" in text_of(report)) == is_shown
    assert ("Shutdown took 2.00 s more" in text_of(report)) == is_shown
