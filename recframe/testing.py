"""Contract tests for models, and the synthetic data that they use."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
import torch
lazy import pytest

import recframe
from recframe import Run, Suggestion
from recframe.core import registry
from recframe.core.contracts import Model
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.ranking import Ranker

CLUSTER_COUNT, CLUSTER_SIZE = 8, 12
RING_SIZE = 60


def generate_cluster_histories(user_count: int = 600, seed: int = 0) -> dict[str, list[str]]:
    """Generate histories that each stay within one item cluster. `c3i7` is in cluster 3.

    Args:
        user_count: The number of histories.
        seed: The random seed.

    Returns:
        The item ids of each user id.
    """
    generator = np.random.default_rng(seed)
    return {
        f"u{user}": [
            f"c{user % CLUSTER_COUNT}i{item}"
            for item in generator.permutation(CLUSTER_SIZE)[: generator.integers(5, 10)]
        ]
        for user in range(user_count)
    }


def generate_ring_walks(user_count: int = 600) -> dict[str, list[str]]:
    """Generate histories in which the item `r7` is usually followed by `r8`.

    Args:
        user_count: The number of histories.

    Returns:
        The item ids of each user id.
    """
    generator = np.random.default_rng(0)
    steps = np.where(
        generator.random((user_count, 8)) < 0.7,
        1,
        generator.integers(RING_SIZE, size=(user_count, 8)),
    )
    items = (generator.integers(RING_SIZE, size=(user_count, 1)) + steps.cumsum(1)) % RING_SIZE
    return {f"u{user}": [f"r{item}" for item in row] for user, row in enumerate(items)}


def generate_invoices(seed: int) -> str:
    """Generate dated orders with repeated items.

    Args:
        seed: Changes only the order of the lines within each order.

    Returns:
        The text of a CSV file.
    """
    generator, line_generator = np.random.default_rng(0), np.random.default_rng(seed)
    rows = [
        f"{user},{item},2024-03-{day:02}\n"
        for user, items in generate_cluster_histories(200).items()
        for day in np.sort(generator.choice(np.arange(1, 29), 4, replace=False))
        for item in line_generator.permutation(generator.choice(items, 3, replace=False))
    ]
    return "".join(["user,item,date\n", *rows])


def _add_dates(user: str, items: Sequence[str]) -> list[dict[str, str]]:
    """Return the items as events on consecutive days, from a first day that depends on `user`."""
    days = enumerate(items, 1 + int(user.lstrip("uv")) % 20)
    return [{"item": item, "time": f"2024-03-{day:02}"} for day, item in days]


def _format_full_table(data: dict[str, list[str]] | str) -> str:
    """Return histories, or a table such as `invoices`, as a table with every optional column."""
    if isinstance(data, str):
        header, *rows = data.splitlines()
    else:
        header = "user,item,date"
        rows = [
            f"{user},{event['item']},{event['time']}"
            for user, items in data.items()
            for event in _add_dates(user, items)
        ]
    return "".join([f"{header},event,weight\n", *(f"{row},purchase,1\n" for row in rows)])


class ModelContract:
    """The tests that every model passes. Subclass it in a file that pytest collects:

        class TestEase(ModelContract):
            model = "ease"

    Attributes:
        model: The plugin's name.
        overrides: Settings, as on the command line.
        device: `cpu` or `cuda`.
        personal: False if the model learns nothing from item co-occurrence.
        full_data: Whether the data has dates, event types, weights, names and categories. None
            adds them only if the model raises `UserError` without them.
    """

    model: ClassVar[str]
    overrides: ClassVar[Sequence[str]] = ()
    device: ClassVar[str] = "cpu"
    personal: ClassVar[bool] = True
    full_data: ClassVar[bool | None] = None

    histories: ClassVar[dict[str, list[str]]] = generate_cluster_histories()
    run: ClassVar[Run]
    _temporary_directory: ClassVar[TemporaryDirectory[str]]

    @classmethod
    def setup_class(cls) -> None:
        cls._temporary_directory = TemporaryDirectory()
        try:
            cls.run = cls.train("first", cls.histories)
        except UserError:
            if cls.full_data is not None:
                raise
            cls.full_data = True
            cls.run = cls.train("first_full", cls.histories)

    @classmethod
    def teardown_class(cls) -> None:
        cls._temporary_directory.cleanup()

    @classmethod
    def train(cls, name: str, data: dict[str, list[str]] | str, *overrides: str) -> Run:
        """Train the model under test.

        Args:
            name: A unique name for the run.
            data: The item ids of each user id, or the text of an event table.
            *overrides: Further settings.

        Returns:
            The saved run, loaded on `device`.

        Raises:
            UserError: The model refuses the data or the settings.
        """
        path = Path(cls._temporary_directory.name, f"{name}.txt")
        if cls.full_data:
            data, overrides = _format_full_table(data), ("data.weight=weight", *overrides)
        elif not isinstance(data, str):
            overrides = ("data=sequences", *overrides)
            data = "".join(f"{user} {' '.join(items)}\n" for user, items in data.items())
        path.write_text(data)
        if cls.full_data or registry.find("model", cls.model).scores_new_items:
            overrides = (
                f"data.item_file={cls._write_item_file()}",
                "data.new_items=false",
                *overrides,
            )
        fixed = "seed=0", f"trainer.accelerator={cls.device}", "baselines=[]", "link=null"
        settings = [*overrides, *fixed, *cls.overrides]
        run = recframe.train(path, cls.model, settings, output=path.with_suffix(""), quiet=True)
        return recframe.load(run.folder, cls.device)

    @classmethod
    def _write_item_file(cls) -> Path:
        """Write titles that identify each item's cluster. The item `c3new` has no events."""
        path = Path(cls._temporary_directory.name, "items.csv")
        rows = [f"r{item},ring" for item in range(RING_SIZE)]
        for cluster in range(CLUSTER_COUNT):
            for item in (*(f"i{n}" for n in range(CLUSTER_SIZE)), "new"):
                rows.append(f"c{cluster}{item},size{item} brand{cluster} range{cluster}")
        header = "item,title"
        if cls.full_data:  # the category is the cluster, and the last word of a title names that
            header += ",category"
            rows = [f"{row},{row.replace(',', ' ').split()[-1]}" for row in rows]
        path.write_text("\n".join([header, *rows]))
        return path

    @property
    def fitted(self) -> Model[Any]:
        return self.run.recommender.saved.model

    def _assert_equivalent(self, first: Run, second: Run, message: str) -> None:
        """GPU sums are not deterministic, so there the fits need only be similarly accurate."""
        if self.device == "cpu":
            assert self._recommend_all(first) == self._recommend_all(second), message
        else:
            first_score, second_score = (run.metrics["valid"]["ndcg@10"] for run in (first, second))
            assert abs(first_score - second_score) < 0.05, message

    def _recommend_all(self, run: Run, k: int = 10) -> Sequence[list[Suggestion]]:
        """Return every user's list for their test-time history."""
        histories = [self._build_test_history(user) for user in self.histories]
        return run.recommend_batch(histories, k, users=list(self.histories))

    def _build_test_history(self, user: str) -> Sequence[Any]:
        items = self.histories[user][:-1]
        return _add_dates(user, items) if self.full_data else items

    def test_finds_the_planted_clusters_or_the_popular_items(self) -> None:
        if self.personal:
            hit_rate = self.run.metrics["test"]["hr@10"]
            assert hit_rate >= 0.9, f"HR@10 is {hit_rate:.2f}, where knowing the clusters gives 1"
        else:
            skewed = {user: items for user, items in self.histories.items() if int(user[1:]) < 80}
            skewed |= {
                f"v{user}": items
                for user, items in generate_cluster_histories(4000).items()
                if "c0i0" in items
            }
            hit_rate = self.train("skewed", skewed).metrics["test"]["hr@10"]
            assert hit_rate >= 0.7, f"HR@10 is {hit_rate:.2f}, where popularity gives 0.8"

    def test_the_latest_event_counts_most(self) -> None:
        if not self.fitted.uses_order:
            pytest.skip("the model does not declare uses_order")
        run, is_correct = self.train("walks", generate_ring_walks(), "data.repeats=mask"), []
        for latest in range(RING_SIZE):
            earlier = (latest + RING_SIZE // 2) % RING_SIZE
            ranked = [
                entry.item for entry in run.recommend([f"r{earlier}", f"r{latest}"], RING_SIZE)
            ]
            ranks = [ranked.index(f"r{(item + 1) % RING_SIZE}") for item in (latest, earlier)]
            is_correct.append(ranks[0] < ranks[1])
        assert np.mean(is_correct) >= 0.85, (
            "histories are given oldest first, and the latest has age 0"
        )

    def test_ties_and_repeats(self) -> None:
        first, second = (
            self.train(f"ties{n}", generate_invoices(n), "data.repeats=recommend") for n in (0, 1)
        )
        self._assert_equivalent(first, second, "the order of an invoice's lines changes the model")
        suggestions = first.recommend(
            ["c0i0", "c0i1", "c0i0"], CLUSTER_COUNT * CLUSTER_SIZE, user="u0"
        )
        assert sorted(entry.item for entry in suggestions) == sorted(first.items)

    def test_baskets_have_no_order(self) -> None:
        run = self.train("baskets", self.histories, "data.ordered=false")
        assert run.metrics["test"]["hr@10"] >= 0.9 or not self.personal
        basket = self.histories["u0"]
        assert run.recommend(basket, user="u0") == run.recommend(basket[::-1], user="u0")

    def test_new_items_are_candidates_and_valid_history(self) -> None:
        if not self.fitted.scores_new_items:
            pytest.skip("the model does not declare scores_new_items")
        run = self.train("new", self.histories, "data.new_items=true")
        new_items = [f"c{cluster}new" for cluster in range(CLUSTER_COUNT)]
        assert run.recommend(["c3i0", "c3i1"], 1, user="u3", only=new_items)[0].item == "c3new"
        assert len(run.recommend(["c3new"], 500, user="u3")) == len(run.items) - 1

    def test_the_declared_axes_are_complete(self) -> None:
        if not self.fitted.axes:
            pytest.skip("the model declares no axes")
        size = len(self.run.items)
        order = np.random.default_rng(0).permutation(size)
        permuted = self.fitted.take("items", torch.as_tensor(order, device=self.device))

        def score_history(model: Model[Any], items: list[int]) -> torch.Tensor:
            histories = Histories.from_lists([items], size)
            return next(Ranker(model, np.ones(size), False).iterate_scores(histories))[1]

        before = score_history(self.fitted, order[[3, 7, 5]].tolist())
        after = score_history(permuted, [3, 7, 5])
        assert np.allclose(before.cpu().numpy()[:, order], after.cpu(), rtol=1e-3, atol=1e-4)

    def test_has_vectors_agrees_with_item_vectors(self) -> None:
        model = self.fitted
        assert model.has_vectors(model.config) == (model.item_vectors() is not None)

    def test_similar_items_are_of_one_cluster(self) -> None:
        if not self.fitted.has_vectors(self.fitted.config):
            pytest.skip("the model has no item vectors")
        nearest = zip(self.run.items, self.run.similar_batch(self.run.items, 3), strict=True)
        share = np.mean([item[:2] == other.item[:2] for item, row in nearest for other in row])
        assert share >= 0.9, f"only {share:.0%} of nearest neighbours share the item's cluster"

    def test_recommends_every_unseen_item_and_no_seen_one(self) -> None:
        lists = self._recommend_all(self.run, k=CLUSTER_COUNT * CLUSTER_SIZE)
        for items, suggestions in zip(self.histories.values(), lists, strict=True):
            assert sorted(entry.item for entry in suggestions) == sorted(
                set(self.run.items) - set(items[:-1])
            )

    def test_a_batch_equals_single_histories(self) -> None:
        k = CLUSTER_COUNT * CLUSTER_SIZE
        for user, batched in zip(
            self.histories, self._recommend_all(self.run, k)[:20], strict=False
        ):
            single = self.run.recommend(self._build_test_history(user), k, user=user)
            first, second = ([entry.score for entry in sorted(row)] for row in (batched, single))
            assert np.allclose(first, second, rtol=1e-3, atol=1e-4), "scores depend on the batch"

    def test_recommending_gives_the_reported_hit_rate(self) -> None:
        pairs = zip(self.histories.values(), self._recommend_all(self.run, k=5), strict=True)
        hits = [items[-1] in [entry.item for entry in row] for items, row in pairs]
        assert np.mean(hits) == self.run.metrics["test"]["hr@5"]

    def test_the_saved_model_can_be_moved(self) -> None:
        moved = shutil.copytree(
            self.run.folder / "model", Path(self._temporary_directory.name, "moved")
        )
        assert self._recommend_all(recframe.load(moved, self.device)) == self._recommend_all(
            self.run
        )

    def test_one_seed_gives_one_model(self) -> None:
        second = self.train("again", self.histories)
        self._assert_equivalent(second, self.run, "use job.seed or the global generators")

    def test_test_events_do_not_reach_the_model(self) -> None:
        replaced = {user: [*items[:-1], "new"] for user, items in self.histories.items()}
        self._assert_equivalent(
            self.train("replaced", replaced), self.run, "a test event was learnt from"
        )
