import io

import numpy as np
import pytest
from support.recordings import Rank, job_of

from unstall.analysis.loaders.summary import summarise_loader
from unstall.analysis.loaders.tags import MAX_TAGS_FITTED, tag_costs
from unstall.analysis.statistics import outlier_threshold
from unstall.report.renderers.terminal import show
from unstall.report.sections.loaders import loader_section
from unstall.store import notes, tables
from unstall.timeline.loading import Batches

BATCHES = 200


@pytest.fixture
def random():
    return np.random.default_rng(0)


def fitted(ms, samples=8, queued_ms=0, **counts):
    zeros = np.zeros(len(ms))
    batches = Batches.of(
        start=zeros, end=ms / 1e3, run_queue=zeros + queued_ms / 1e3, seq=np.arange(len(ms)), samples=zeros + samples
    )
    return {cost.name: cost for cost in tag_costs({name: 1.0 * count for name, count in counts.items()}, batches)}


@pytest.mark.parametrize("seed", range(5))
def test_planted_costs_are_recovered_when_tags_are_correlated_and_the_machine_pauses(seed):
    random = np.random.default_rng(seed)
    video = random.binomial(3, 0.3, BATCHES)
    caption = np.where(random.random(BATCHES) < 0.85, video, random.binomial(3, 0.3, BATCHES))
    audio = (video > 0) ^ (random.random(BATCHES) < 0.15)
    ms = (10 + 20 * video + 5 * audio) * random.normal(1, 0.02, BATCHES)
    ms[random.choice(BATCHES, 3)] += 300
    costs = fitted(ms, video=video, caption=caption, audio=audio)
    assert np.corrcoef(video, caption)[0, 1] > 0.7
    assert (costs["video"].own_ms, costs["audio"].own_ms) == pytest.approx((20, 5), rel=0.15)
    assert abs(costs["caption"].own_ms) < 0.75
    assert costs["caption"].batch_ms.mean > 30
    assert list(costs) == ["video", "audio", "caption"]


def test_counts_and_times_are_of_the_batches_that_hold_the_tag():
    cost = fitted(np.array([1.0, 10, 2, 60, 20]), image=np.array([0, 1, 0, 3, 1]))["image"]
    times = cost.batch_ms
    assert (cost.batches, cost.count, times.mean, times.p50, times.min, times.max) == (3, 5, 30, 20, 10, 60)
    assert (cost.own_ms, cost.note) == (None, "too few batches")


def test_a_tags_own_long_tail_is_part_of_its_cost(random):
    remote = random.random(2000) < 0.3
    extra = random.lognormal(2, 0.8, 2000)
    cost = fitted(5 + remote * extra, remote=remote)["remote"]
    assert cost.own_ms == pytest.approx(extra[remote].mean(), rel=0.15)


def test_a_rare_costly_tag_is_not_taken_for_noise(random):
    rare = np.isin(np.arange(BATCHES), [50, 120])
    assert fitted(random.normal(10, 1, BATCHES) + 500 * rare, rare=rare)["rare"].own_ms == pytest.approx(500, rel=0.01)


def test_waiting_for_a_core_and_larger_batches_are_not_blamed_on_a_tag(random):
    samples = random.integers(4, 40, BATCHES)
    text = random.binomial(samples, 0.5)
    cost = fitted(2.0 * samples + 3 * text, samples, queued_ms=3 * text, text=text)["text"]
    assert cost.own_ms == pytest.approx(0, abs=1e-6)


def test_the_interval_holds_the_truth_about_as_often_as_it_claims(random):
    def holds():
        image = random.binomial(4, 0.3, 100)
        cost = fitted(20 + 3 * image + random.normal(0, 1 + image), image=image)["image"]
        return abs(cost.own_ms - 3) <= cost.error_ms

    assert 0.9 <= np.mean([holds() for _ in range(200)]) < 1


def test_families_that_cover_every_sample_still_get_costs(random):
    samples = np.append(np.full(BATCHES - 1, 8), 3)
    flac, web = random.binomial(samples, 0.5), random.binomial(samples, 0.3)
    ms = 1.0 * samples + 4 * flac + 2 * web + random.normal(0, 0.1, BATCHES)
    costs = fitted(ms, samples, disk=samples - web, flac=flac, wav=samples - flac, web=web)
    own = {name: cost.own_ms for name, cost in costs.items()}
    assert (own["flac"] - own["wav"], own["web"] - own["disk"]) == pytest.approx((4, 2), abs=0.05)
    assert sorted(own.values())[:2] == pytest.approx([0, 1], abs=0.05)
    assert all(cost.note for cost in costs.values())


def test_what_cannot_be_told_is_unknown_with_the_reason(random):
    image, video = random.binomial(2, 0.5, (2, BATCHES))
    costs = fitted(5.0 + 7 * image + 2 * video, always=np.ones(BATCHES), image=image, jpeg=2 * image, video=video)
    assert {name: cost.note for name, cost in costs.items() if cost.own_ms is None} == {
        "always": "the same in every batch",
        "image": "always comes with jpeg",
        "jpeg": "always comes with image",
    }
    assert costs["video"].own_ms == pytest.approx(2)


def test_a_tag_for_every_file_does_not_swamp_the_fit(random):
    files = {f"file{number}": np.arange(BATCHES) == number for number in range(BATCHES)}
    image = random.binomial(2, 0.5, BATCHES)
    costs = fitted(5.0 + 7 * image, image=image, **files)
    assert costs["image"].own_ms == pytest.approx(7)
    assert sum(cost.own_ms is not None for cost in costs.values()) <= MAX_TAGS_FITTED


def test_a_recorded_loaders_summary_has_its_tags():
    rank = Rank()
    rank.loader()
    rank.writer.note(notes.Name(1, "[red]flac"))
    epoch = rank.iterate()
    for seq in range(30):
        key, start = {"in_process": True, "generation": epoch, "seq": seq}, rank.now
        rank.next_batch(epoch, 2 + 6 * (seq % 3))
        rank.add(tables.BATCHES, start=start, end=rank.now, samples=8, **key)
        rank.add(tables.TAGS, name=1, count=seq % 3, **key)
        rank.step()
    (analysed,) = job_of(rank).ranks
    show(text := io.StringIO(), loader_section(summarise_loader(analysed.loaders[0], 0), False))
    assert "[red]flac 20 30 11.0 ms 11.0 ms 8.00 ms 14.0 ms 6.00 ms" in " ".join(text.getvalue().split())


def test_a_heavy_tail_does_not_hide_outliers_and_a_steady_loader_has_none(random):
    ms = np.concatenate([random.normal(10, 1, 80), np.full(18, 100), [10**4, 10**5]])
    assert np.sum(ms > outlier_threshold(ms)) == 20
    assert outlier_threshold(np.full(50, 10)) == 20
