from itertools import pairwise

import numpy as np

from recframe.data.log import number


def test_the_shop_is_seeded_labelled_and_numbered_in_id_order(read):
    log, repeated, other = (read.log(reader="demo", seed=seed) for seed in (0, 0, 1))
    assert read.pairs(log) == read.pairs(repeated) != read.pairs(other)
    assert (log.synthetic, log.dated, log.ordered) == (True, True, True)
    assert 30_000 < len(log.items) < 40_000
    assert len(set(log.catalogue.names)) == len(log.catalogue) == 864
    for ids in (log.user_ids, log.catalogue.ids):
        assert number(ids)[1] == ids


def test_customers_buy_the_complement_next(read):
    catalogue = read.log(reader="demo").catalogue
    product = {item: catalogue.names[n].split(" (")[0] for item, n in catalogue.indices.items()}
    following = [
        product[after] == "Sleeping Bag"
        for history in read.histories(reader="demo").values()
        for before, after in pairwise(history)
        if product[before] == "Tent"
    ]
    assert np.mean(following) > 0.4
