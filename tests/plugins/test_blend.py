import pytest

import recframe

INVERTED_PLUGIN = """
    from recframe.plugin import Model, NoConfig, register

    @register
    class Inverted(Model[NoConfig]):
        @classmethod
        def fit(cls, config, train, job):
            return cls(config, {"pairs": -1e6 * (train.matrix().T @ train.matrix()).toarray()})
        def score(self, batch):
            return batch.sum(self.weights["pairs"])
"""


def test_a_harmful_member_gets_a_small_weight_at_any_scale(here, planted_file, plugin_folder):
    plugin_folder("inverted", INVERTED_PLUGIN)
    members = ["model.members.cbow=null", "model.members.svd=null", "model.members.inverted={}"]
    metrics = recframe.train(model="blend", overrides=[*planted_file, *members], quiet=True).metrics
    assert list(metrics["settled"]["members"]) == ["transitions", "inverted"]
    assert metrics["settled"]["weights"]["inverted"] < 1
    assert metrics["test"]["hr@10"] > 0.9


def test_members_are_resolved_and_a_per_user_one_is_served(
    here, planted_file, guide_plugins, board
):
    members = [
        "model.members.cbow=null",
        "model.members.svd=null",
        "model.members.bpr.epochs=2",
        "model.weights.bpr=0.3",
    ]
    run = recframe.train(model="blend", overrides=[*planted_file, *members], quiet=True)
    selected = run.metrics["settled"]
    assert selected["weights"] == {"transitions": 1, "bpr": 0.3}
    assert selected["members"]["transitions"]["tau"] is not None
    assert (run.folder / "model/users.json").exists()
    assert "refit/bpr/loss_per_epoch" in board(run.folder).Tags()["scalars"]


def test_two_members_may_be_of_one_kind(here, planted_file):
    members = "cbow=null", "small.plugin=svd", "small.dim=2"
    overrides = [*planted_file, *(f"model.members.{setting}" for setting in members)]
    arrays = recframe.train(model="blend", overrides=overrides).recommender.saved.model.weights
    assert (arrays["small/vectors"].shape[1], arrays["svd/vectors"].shape[1]) == (2, 96)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.members.cbow.dmi=8", "model.members.cbow.dim"),
        ("model.members.cbwo.dim=8", "Did you mean 'cbow'"),
        ("model.weights.sasrec=1", "cbow, svd, transitions"),
    ],
)
def test_invalid_member_settings_are_refused_early(cli, override, cause):
    assert cause in cli("train", "model=blend", override, "data.path=missing.csv", status=2).err
