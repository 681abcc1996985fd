import numpy as np
import pytest
import torch

import recframe
from recframe.data.catalogue import Catalogue
from recframe.errors import UserError


def test_text_of_the_id_pattern_is_never_a_name():
    films = Catalogue(["1", "2"], ["300", "Heat"])
    assert [films.lookup(text) for text in ("300", "heat", "2.0", "02")] == [None, 1, 1, None]
    assert Catalogue(["tt1"], ["300"]).lookup("300") == 0
    assert Catalogue(["42", "42.0"]).lookup("42.0") == 1


@pytest.mark.parametrize("suffix", ["", ".0"])
def test_a_number_of_any_type_is_the_same_id(here, suffix):
    rows = [
        f"{17850 + u}{suffix},{10 + (u + n) % 9}{suffix}\n" for u in range(30) for n in range(4)
    ]
    (here / "log.csv").write_text("user,item\n" + "".join(rows))
    run = recframe.train("log.csv", model="poprec", quiet=True)
    for ids in ([10], [10.0], ["10"], ["10.0"], np.array([10.0], np.float32), torch.tensor([10])):
        assert [entry.item for entry in run.recommend([11], only=ids)] == [f"10{suffix}"]
        assert f"10{suffix}" not in [entry.item for entry in run.recommend([11], exclude=ids)]
        assert f"10{suffix}" not in [entry.item for entry in run.recommend(ids)]
    lists = [
        suggestions for user in (17850, "17850.0") for _, suggestions in run.user_lists([user])
    ]
    assert lists[0] == lists[1] == run.recommend([10, 11, 12, 13])
    with pytest.raises(UserError, match="no user"):
        run.user_lists(["017850"])
