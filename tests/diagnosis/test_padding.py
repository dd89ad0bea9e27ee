import pytest
from support.jobs import Loading
from support.recordings import Rank, report_of

from unstall.store import tables

ROWS = 8


def padded(length, longest, width, batch_ms=1, **more):
    batch = {"tokens": ROWS * length, "positions": ROWS * width}
    return Loading([batch_ms] * 100, batch=batch, beside={tables.PADDING: {"needed": ROWS * longest}}, **more)


def with_widths(step_ms, sampler="RandomSampler"):
    """Each batch is padded to its longest sequence, and is half padding."""
    rank = Rank()
    rank.loader(sampler=sampler)
    epoch = rank.iterate()
    for seq, width in enumerate([40, 80, 120, 160] * 10):
        key, positions = {"in_process": True, "generation": epoch, "seq": seq}, ROWS * width
        contents = {"samples": ROWS, "tokens": positions // 2, "positions": positions}
        rank.add(tables.BATCHES, **key, **contents, start=rank.now, end=rank.now + 0.01)
        rank.add(tables.PADDING, **key, needed=positions)
        rank.next_batch(epoch)
        rank.step(step_ms(width))
    return report_of(rank).findings


def test_padding_to_a_fixed_width_is_needless_work_and_no_waiting():
    report = report_of(padded(30, 32, 128).build())
    (found,) = report.findings
    assert (found.cause, found.lost_s) == ("padding_waste", pytest.approx(0.9 * 0.75, rel=0.02))
    assert ("its longest" in found.fix, "like length" in found.fix, found.side_effects) == (True, False, [])
    assert report.waiting_share < 0.02


@pytest.mark.parametrize(("sampler", "advice"), [("RandomSampler", "like length"), ("LengthGroupedSampler", "Pack")])
def test_only_what_the_job_does_not_do_yet_is_advised(sampler, advice):
    (found,) = with_widths(lambda width: 10 + width / 10, sampler)
    assert advice in found.fix
    assert "its longest" not in found.fix
    assert found.speedup == pytest.approx(20 / 15, rel=0.02)


def test_a_model_that_is_no_slower_on_wider_batches_loses_nothing():
    assert with_widths(lambda _: 20) == []


def test_a_little_padding_is_no_finding():
    assert report_of(padded(120, 126, 128).build()).findings == []


def test_shorter_steps_give_nothing_behind_a_slow_loader():
    assert [found.cause for found in report_of(padded(30, 32, 128, batch_ms=60).build()).findings] == ["sample_io"]


def test_ranks_lose_it_once():
    ranks = [padded(30, 32, 128, rank=(number, 2)).build(100 * (number + 1)) for number in range(2)]
    (found,) = report_of(*ranks).findings
    assert (found.ranks, found.lost_s) == ([0, 1], pytest.approx(0.9 * 0.75, rel=0.02))
