"""Which steps are timed, and when the answer is clear."""

import numpy as np
import pytest
from support.jobs import Loading
from support.recordings import job_of

from unstall.diagnosis.diagnose import diagnose
from unstall.errors import UnstallError
from unstall.experiments.trials.change import Change, named_changes
from unstall.experiments.trials.interval import FEWEST_RUNS, MOST_RUNS, speedup_of
from unstall.experiments.trials.race import Side, race, speedup
from unstall.experiments.trials.results import Outcome
from unstall.experiments.trials.runs import Run
from unstall.experiments.trials.suggestions import suggestions
from unstall.experiments.trials.window import Window, pace_of, window_of


def job(batch_ms=(0,) * 100, **options):
    return job_of(Loading(list(batch_ms), **options).build())


def test_a_long_job_is_timed_over_whole_epochs_after_its_warm_up():
    first = job([0] * 70, step_ms=20, epochs=8, boot_ms=700)
    window = window_of(first, ended_by_itself=False)
    assert (window.period, (window.steps - window.warmup) % 70, window.is_whole) == (70, 0, False)
    assert pace_of(first, window).step == pytest.approx(0.02 + 0.7 / 70, rel=0.01)
    kept = job([0] * 70, step_ms=20, epochs=8, boot_ms=700, persistent=True)
    assert pace_of(kept, window).sample == pytest.approx(0.02 / 8, rel=0.01)


def test_a_short_job_is_timed_as_it_will_run():
    before, after = (job([0] * 20, epochs=3, boot_ms=600, persistent=each) for each in (False, True))
    window = window_of(before, ended_by_itself=True)
    measured = pace_of(before, window).step / pace_of(after, window).step
    assert window.is_whole and measured == pytest.approx(before.loop_s / after.loop_s, rel=0.04)


def outcomes(gain, noise, tries=400):
    random = np.random.default_rng(0)
    for _ in range(tries):
        before, after = np.exp(random.normal(0, noise, (2, MOST_RUNS)))
        looks = (speedup_of(gain * before[:n], after[:n], 0.04).outcome for n in range(FEWEST_RUNS, MOST_RUNS + 1))
        yield next((each for each in looks if each != Outcome.UNCLEAR), Outcome.UNCLEAR)


@pytest.mark.parametrize("noise", [0.005, 0.02, 0.05])
def test_noise_is_rarely_a_gain_and_a_real_gain_is_found(noise):
    assert list(outcomes(1, noise)).count(Outcome.FASTER) <= 400 / 20
    assert list(outcomes(1.15, noise)).count(Outcome.FASTER) >= 400 * 18 / 20


class Scripted:
    """Stands in for the runner. A variable gives each run's step."""

    def __init__(self, left_s=1000):
        self.left_s, self.order = left_s, []

    def run(self, change, _purpose, **_):
        self.order.append(step_ms := int(dict(change.variables).get("MS", 20)))
        self.left_s -= 10
        return Run(job(step_ms=step_ms), 10, None) if step_ms else Run(None, 1, "crashed with OutOfMemoryError")


def sides(*steps_ms):
    return [Side(Change(variables=(("MS", str(ms)),)), Window(5, 100)) for ms in steps_ms]


def test_sides_take_turns_until_each_is_clear_and_a_crash_is_a_result():
    runner, before, variants = Scripted(), Side(Change(), Window(5, 100)), sides(10, 0, 40)
    race(runner, before, variants)
    assert runner.order == [40, 0, 10, 20, 20, 10, 40]
    assert [speedup(before, each).outcome for each in variants[::2]] == [Outcome.FASTER, Outcome.SLOWER]
    assert (speedup(before, variants[1]), variants[1].problem) == (None, "The job crashed with OutOfMemoryError")


def test_the_budget_ends_a_race():
    runner, before = Scripted(left_s=30), Side(Change(), Window(5, 100))
    race(runner, before, sides(10))
    assert runner.order == [10, 20]


def test_a_healthy_job_suggests_nothing_and_a_starved_one_more_workers():
    healthy, starved = job(), job([60] * 100)
    assert suggestions(healthy, diagnose(healthy)) == []
    (best, *_) = suggestions(starved, diagnose(starved))
    assert {each.name: each.value for each in best.settings}["num_workers"] >= 6


def test_each_args_is_one_variant_and_secrets_are_not_shown():
    changes = named_changes(["threads=2"], ["HF_TOKEN=hunter2"], ["-b 64", "-b '1 28'"])
    assert [each.words for each in changes] == [
        ["threads=2", "HF_TOKEN=***", "-b 64"],
        ["threads=2", "HF_TOKEN=***", "-b '1 28'"],
    ]
    assert changes[0].variables == (("HF_TOKEN", "hunter2"),)


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        (([], ["THREADS"], []), "NAME=VALUE"),
        (([], [], ["'open"]), "quotation"),
        (([], [], [" "]), "empty"),
        ((["Rows:fused=True"], [], []), "whole job"),
        ((["gc_freeze=False"], [], []), "only be set to True"),
    ],
)
def test_a_bad_change_is_refused(named, cause):
    with pytest.raises(UnstallError, match=cause):
        named_changes(*named)
