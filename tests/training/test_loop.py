import json
import re

import pytest
import torch

import recframe
from recframe.nn.embedding import AdagradEmbedding
from recframe.ranking import Ranker

PEAKED_MODEL = '''
    from dataclasses import dataclass
    import torch
    from pytorch_lightning import LightningModule
    from recframe.plugin import Model, register

    @dataclass
    class Config:
        epochs: int = 30

    class Counter(LightningModule):
        """Counts epochs, and is right about clusters only after the third."""
        min_epochs = 10
        def __init__(self):
            super().__init__()
            self.count = torch.nn.Parameter(torch.zeros(()))
        def train_dataloader(self):
            return range(50)
        def training_step(self, step):
            self.log("custom", 7.0)
            return self.count * 0 + 1
        def on_train_epoch_end(self):
            self.count.data += 1
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    @register
    class Peaked(Model[Config]):
        @classmethod
        def fit(cls, config, train, job):
            module, pairs = Counter(), (train.matrix().T @ train.matrix()).toarray()
            return job.train(module, lambda: cls(config, {"count": module.count, "pairs": pairs}))
        def score(self, batch):
            return batch.sum(self.weights["pairs"]) * (1 if self.weights["count"] == 3 else -1)
'''


def test_stops_early_and_refits_for_the_best_number_of_epochs(
    cli, planted_file, plugin_folder, board
):
    plugin_folder("peaked", PEAKED_MODEL)
    cli("train", "model=peaked", *planted_file, "validation.patience=2", "output=run")
    run = recframe.load("run")
    assert run.metrics["settled"] == {"epochs": 3}
    assert min(run.metrics["valid"]["hr@10"], run.metrics["test"]["hr@10"]) > 0.9
    curves = board("run")
    assert [len(curves.Scalars(f"{stage}/loss_per_epoch")) for stage in ("select", "refit")] == [
        5,
        3,
    ]
    assert curves.Scalars("select/custom")[0].value == 7


@pytest.mark.parametrize(("min_epochs", "expected_epochs"), [(10, 10), (0, 8)])
def test_default_early_stopping_waits_for_a_modules_minimum_epochs(
    cli, planted_file, plugin_folder, board, min_epochs, expected_epochs
):
    plugin_folder("peaked", PEAKED_MODEL.replace("min_epochs = 10", f"min_epochs = {min_epochs}"))
    cli("train", "model=peaked", *planted_file, "split.refit=false", "output=run")
    assert len(board("run").Scalars("select/loss_per_epoch")) == expected_epochs


def test_max_epochs_overrides_the_models(cli, planted_file, board):
    cli("train", *planted_file, "model.epochs=1", "trainer.max_epochs=3", "output=run")
    assert len(board("run").Scalars("select/valid_ndcg@10")) == 3


@pytest.mark.parametrize("lr", ["30", "1e30"])
def test_divergence_stops_the_run_and_saves_no_model(cli, planted_file, here, lr):
    assert "diverged" in cli("train", *planted_file, f"model.lr={lr}", "output=run", status=2).err
    assert not (here / "run/model").exists()
    cli("train", *planted_file, "model.epochs=1", "output=run")


def test_the_threshold_of_divergence_is_a_setting(cli, planted_file):
    overrides = *planted_file, "model.lr=30", "model.epochs=1"
    assert "trainer.divergence" in cli("train", *overrides, status=2).err
    cli("train", *overrides, "trainer.divergence=null")


def test_tensorboard_has_curves_results_probes_and_the_projector(cli, here, board):
    cli("train", "data.customers=300", "model.epochs=2", "model.dim=8", "output=run")
    events = board("run")
    curves = {"loss_per_step", "loss_per_epoch", "events_per_second", "valid_ndcg@10"}
    assert {f"select/{name}" for name in curves} | {"test/ndcg@10"} <= set(events.Tags()["scalars"])
    assert events.PluginTagToContent("hparams")
    tables = [
        event.tensor_proto.string_val[0].decode()
        for event in events.Tensors("select/nearest_items/text_summary")
    ]
    cells = [[line.split(" | ") for line in table.splitlines()[2:]] for table in tables]
    assert [(len(rows), len(rows[0])) for rows in cells] == [(16, 9), (16, 9)]
    assert [row[0] for row in cells[0]] == [row[0] for row in cells[1]]
    labels = (here / "run/tensorboard/items.tsv").read_text().splitlines()
    assert (here / "run/tensorboard/vectors.bytes").stat().st_size == (len(labels) - 1) * 8 * 4


def test_names_stay_text_in_probes_and_the_projector(cli, here, board):
    names = [
        "A|B",
        "*NSYNC*",
        "![x](y)",
        "[red]",
        "=1+1",
        'O\'Neil "Jr"',
        "tab\there",
        "<b>\x1b[2J",
    ]
    rows = [{"user": u, "item": f"i{i}", "name": n} for u in range(9) for i, n in enumerate(names)]
    (here / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "probes.items=[[red],i0]", "model.epochs=1", "split.test=0", "output=run"
    printed = cli("train", "data.path=log.jsonl", *options).err
    assert "[red] →" in printed
    assert "\x1b" not in printed
    from tensorboard.plugin_util import markdown_to_safe_html

    table = board("run").Tensors("refit/nearest_items/text_summary")[0].tensor_proto.string_val[0]
    html = markdown_to_safe_html(table.decode())
    assert set(re.findall(r"<(\w+)", html)) == {"table", "thead", "tbody", "tr", "th", "td"}
    assert html.count("<td>") == 2 * 9
    labels = (here / "run/tensorboard/items.tsv").read_text().splitlines()
    assert [len(line.split("\t")) for line in labels] == [4] * 9


def test_an_unknown_probe_is_refused_before_training(cli, here):
    assert "'Tent (Black)'" in cli("train", "probes.items=[tent (b]", status=2).err
    assert not (here / "outputs").exists()


def test_a_model_too_large_for_memory_is_refused(cli, planted_file):
    assert "Lower model.dim" in cli("train", *planted_file, "model.dim=1000000000", status=2).err


@pytest.mark.parametrize(
    "settings",
    [
        ["model=item2vec"],
        ["model=sasrec", "trainer.gradient_clip_val=1"],
        ["model=gru4rec", "model.lr=0.03"],
        ["model=bert4rec", "trainer.accumulate_grad_batches=2", "model.lr=0.01"],
    ],
)
def test_mixed_precision_trains(cli, planted_file, settings):
    options = "trainer.precision=bf16-mixed", "model.epochs=2", "model.dim=16", "split.refit=false"
    cli("train", *planted_file, *settings, *options, "output=run")
    assert recframe.load("run").metrics["test"]["hr@10"] > 0.5


def test_a_list_of_gpus_on_the_cpu_is_refused(cli):
    assert "names GPUs" in cli("train", "trainer=cpu", "trainer.devices=[1]", status=2).err


def test_only_the_steps_run_in_lower_precision(cli, planted_file, monkeypatch):
    precisions = {}

    def record_precision(owner, name):
        method = getattr(owner, name)

        def call_and_record(*arguments):
            precisions.setdefault(name, set()).add(torch.get_float32_matmul_precision())
            return method(*arguments)

        monkeypatch.setattr(owner, name, call_and_record)

    record_precision(AdagradEmbedding, "update")
    record_precision(Ranker, "top")
    cli("train", *planted_file, "model.epochs=2")
    cli("train", *planted_file, "model.lr=1e9", status=2)
    assert precisions == {"update": {"medium"}, "top": {"highest"}}
    assert torch.get_float32_matmul_precision() == "highest"
