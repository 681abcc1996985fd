from dataclasses import replace

import numpy as np

from recframe.core.kind_groups import MAX_GROUP_COUNT, group_kinds
from recframe.plugin import Histories, get_kind_grids


def generate_histories(rates, event_counts):
    """Each history has an event of one type, and then a target event: of its item at that rate."""
    kinds = np.arange(len(rates)).repeat(event_counts)
    converts = np.random.default_rng(0).random(len(kinds)) < np.array(rates)[kinds]
    return replace(
        Histories.from_lists(np.c_[np.zeros_like(kinds), ~converts], 2),
        kinds=np.c_[kinds, np.full_like(kinds, len(rates))].ravel().astype(np.int16),
        kind_names=(*map(str, range(len(rates))), "buy"),
        target_kinds=(len(rates),),
    )


def test_a_rare_type_that_converts_is_not_grouped_with_the_common_ones():
    train = generate_histories([0.02] * 100 + [0.25] * 18 + [0.9], [300] * 118 + [100])
    groups = group_kinds(list(range(119)), train)
    assert len(groups) == MAX_GROUP_COUNT
    assert sorted(kind for group in groups for kind in group) == list(range(119))
    assert [118] in groups
    assert all(max(group) < 100 or min(group) >= 100 for group in groups)


def test_few_types_are_searched_one_by_one_and_a_set_weight_is_not_searched():
    grids = get_kind_grids("kinds", {"1": 2.0}, generate_histories([0.1] * 6, 10))
    assert list(grids) == ["kinds.0", "kinds.2", "kinds.3", "kinds.4", "kinds.5"]
    assert len({grid.group for grid in grids.values()}) == 5
