"""The quick ways for long arrays, against the plain ones."""

import numpy as np
import pytest

from unstall.analysis import arrays, growth, joins
from unstall.store.columns import Columns, constant, selected

SIZES = [0, 1, 9, 3000, 70_001]


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("or_at", [False, True])
@pytest.mark.parametrize("odd", [[], [-np.inf, np.inf], [np.nan]])
def test_counting_agrees_with_a_binary_search(random, size, or_at, odd):
    times = np.sort(1e6 + random.integers(0, size + 1, size) / 7)
    instants = np.concatenate([odd, [0], times, np.nextafter(times, 0), np.nextafter(times, 1e9), times[::-1], [1e9]])
    expected = np.searchsorted(times, instants, side="right" if or_at else "left")
    assert np.array_equal(arrays.count_before(times, instants, or_at=or_at), expected)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("apart", [1, 10**6])
def test_rows_are_found_where_they_first_stand(random, size, apart):
    keys, wanted = ([random.integers(-n, 3 * n, size), random.integers(0, 40 * n, size) * apart] for n in (1, 2))
    first = {key: row for row, key in reversed(list(enumerate(zip(*keys, strict=True))))}
    assert joins.find_rows(keys, wanted).tolist() == [first.get(key, -1) for key in zip(*wanted, strict=True)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("backwards", [False, True])
def test_the_nearest_switch_decides(random, size, backwards):
    on, off = random.random((2, size)) < 0.1
    direction, state, expected = -1 if backwards else 1, False, []
    for is_on, is_off in zip(on[::direction], off[::direction], strict=True):
        state = bool(is_on or (state and not is_off))
        expected.append(state)
    assert arrays.is_on(on, off, backwards=backwards).tolist() == expected[::direction]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("groups", [3, 2000])
@pytest.mark.parametrize("arrange", [np.sort, np.array])
def test_figures_by_group(random, size, groups, arrange):
    group, values = arrange(random.integers(-1, groups, size)), random.random(size)
    members, places = {number: [] for number in range(-1, groups)}, []
    for number, value in zip(group.tolist(), values.tolist(), strict=True):
        places.append(len(members[number]))
        members[number].append(value)
    listed = list(members.values())[1:]
    assert arrays.place_in_group(group).tolist() == places
    np.testing.assert_allclose(arrays.sum_by(group, values, groups), list(map(sum, listed)))
    np.testing.assert_equal(arrays.max_by(group, values, groups), [max(each, default=np.nan) for each in listed])


def test_sums_between_bounds_that_repeat_or_reach_the_end():
    assert arrays.sums_between(np.arange(6.0), np.array([1, 1, 3, 3, 6, 6])).tolist() == [0, 3, 0, 12, 0]
    assert arrays.sums_between(np.arange(6.0), np.array([0, 2])).tolist() == [1]


def test_a_constant_column_stays_one_and_takes_no_memory():
    rows = Columns(time=np.array([3.0, 1, 2]), thread=constant(7, 3)).sorted_by("time")[np.array([True, False, True])]
    assert (rows.time.tolist(), rows.thread.tolist(), rows.thread.strides) == ([1, 3], [7, 7], (0,))
    assert arrays.take(rows.thread, np.array([0, -1, 2]), -1).tolist() == [7, -1, -1]


def test_the_growth_of_many_totals_is_that_of_each(random):
    group, times, totals = random.integers(0, 200, 600), random.random(600), random.integers(-1, 9, 600)
    rows = Columns(group=group, time=times, total=totals).sorted_by("time")
    each = [growth.growth(own.time, own.total, 0.2, 0.7) for own in (rows[rows.group == n] for n in range(200))]
    np.testing.assert_allclose(growth.growth_by(group, times, totals, 200, 0.2, 0.7), np.array(each, dtype=float))


def test_a_selection_is_like_the_rows_themselves():
    rows = selected(Columns(a=np.arange(4), b=np.arange(4) * 2), np.array([True, False, True, True]))
    assert (len(rows), rows.b.tolist(), rows[rows.a > 0].b.tolist(), rows[:1].a.tolist()) == (3, [0, 4, 6], [4, 6], [0])
    assert Columns.join([rows, rows.replace(a=rows.b)]).a.tolist() == [0, 2, 3, 0, 4, 6]
