"""Operations on columns, against plain loops."""

import numpy as np
import pytest

from unstall.analysis.host import growth
from unstall.timeline import arrays, joins
from unstall.timeline.loading import Tags

SIZES = [0, 1, 9, 3000]


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("apart", [1, 10**6])
def test_rows_are_found_where_they_first_stand(random, size, apart):
    keys, wanted = ([random.integers(-n, 3 * n, size), random.integers(0, 40 * n, size) * apart] for n in (1, 2))
    first = {key: row for row, key in reversed(list(enumerate(zip(*keys, strict=True))))}
    assert joins.find_rows(keys, wanted).tolist() == [first.get(key, -1) for key in zip(*wanted, strict=True)]


@pytest.mark.parametrize("size", SIZES)
def test_the_nearest_switch_decides(random, size):
    on, off = random.random((2, size)) < 0.1
    state, expected = False, []
    for is_on, is_off in zip(on, off, strict=True):
        state = bool(is_on or (state and not is_off))
        expected.append(state)
    assert arrays.is_on(on, off).tolist() == expected
    assert arrays.is_on(on[::-1], off[::-1], backwards=True).tolist() == expected[::-1]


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


def test_the_growth_of_many_totals_is_that_of_each(random):
    group, times, totals = random.integers(0, 200, 600), random.random(600), random.integers(-1, 9, 600)
    order = np.argsort(times)
    each = [growth.growth(times[own], totals[own], 0.2, 0.7) for own in (order[group[order] == n] for n in range(200))]
    np.testing.assert_allclose(growth.growth_by(group, times, totals, 200, 0.2, 0.7), np.array(each, dtype=float))


def test_a_table_has_only_its_own_columns_and_none_can_be_changed():
    tags = Tags.of(batch=[3, 1, 2], name=7)
    assert (tags.name.tolist(), tags.count.tolist(), len(Tags.of())) == ([7, 7, 7], [0, 0, 0], 0)
    assert Tags.join([tags.sorted_by(tags.batch), Tags.of(), tags[tags.batch > 2]]).batch.tolist() == [1, 2, 3, 3]
    with pytest.raises(ValueError, match="read-only"):
        tags[:2].batch[0] = 5
    with pytest.raises(TypeError, match="colour"):
        tags.replace(colour=tags.name)
