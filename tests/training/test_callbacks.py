"""Users' callbacks, the datamodule that they see, and the Trainer's pass-through settings."""

import sys

import pytest

import recframe

SMALL = "data.customers=100", "baselines=[]", "probes.count=0", "output=run"
TRAINED = "model.dim=8", "model.epochs=3"
CALLBACKS = """
    from pytorch_lightning import Callback, LightningDataModule

    fits = []

    class Recorder(Callback):
        def __init__(self, last_epoch):
            self.last_epoch, self.epoch_count = last_epoch, 0
        def on_train_epoch_end(self, trainer, module):
            self.epoch_count += 1
            trainer.should_stop = self.epoch_count == self.last_epoch
        def on_train_end(self, trainer, module):
            assert isinstance(trainer.datamodule, LightningDataModule)
            fits.append((trainer.datamodule, self.epoch_count, set(trainer.callback_metrics)))
"""
TIMER = "+callbacks.timer._target_=pytorch_lightning.callbacks.Timer"


def test_each_fit_has_a_new_callback_and_its_own_stages_data(cli, plugin_folder):
    plugin_folder("hooks", CALLBACKS)
    recorder = "+callbacks.recorder._target_=recframe.user_plugins.hooks.Recorder"
    cli("train", *SMALL, *TRAINED, recorder, "callbacks.recorder.last_epoch=2", TIMER)
    fits = sys.modules["recframe.user_plugins.hooks"].fits
    (select, select_epochs, metric_names), (refit, refit_epochs, _) = fits
    assert (select.name, refit.name) == ("select", "refit")
    assert (select_epochs, refit_epochs) == (2, recframe.load("run").metrics["settled"]["epochs"])
    assert len(select.train.items) < len(refit.train.items)
    assert len(select.catalogue) == select.train.n_items
    assert len(select.holdout) > 0
    assert refit.holdout is None
    assert metric_names >= {"loss_per_epoch", "valid_ndcg@10"}


def test_lightnings_own_callbacks_work(cli, here, board):
    checkpoint = "+callbacks.best._target_=pytorch_lightning.callbacks.ModelCheckpoint"
    progress_bar = "+callbacks.bar._target_=pytorch_lightning.callbacks.TQDMProgressBar"
    overrides = ["callbacks=[lr_monitor,device_stats]", checkpoint, progress_bar]
    overrides += ["callbacks.best.monitor=loss_per_epoch", "callbacks.best.dirpath=best"]
    cli("train", "model=sasrec", *SMALL, *TRAINED, "split.refit=false", *overrides)
    tags = board("run").Tags()["scalars"]
    assert any(tag.startswith("select/lr-") for tag in tags)
    assert any(tag.startswith("select/DeviceStatsMonitor") for tag in tags)
    assert len(list((here / "best").glob("*.ckpt"))) == 1


def test_the_profiler_times_the_steps(cli, caplog, monkeypatch):
    monkeypatch.setattr(
        "logging.Logger.callHandlers", lambda _, record: caplog.handler.emit(record)
    )
    cli("train", *SMALL, *TRAINED, "trainer.profiler=simple", "split.refit=false")
    assert "run_training_batch" in caplog.text


def test_settings_without_effect_are_named(cli):
    overrides = TIMER, "trainer.profiler=simple", "trainer.precision=bf16-mixed"
    message = cli("train", "model=poprec", *SMALL, *overrides).err
    assert "Not used: callbacks, trainer.profiler, trainer.precision. model=poprec" in message
    message = cli("train", *SMALL, *TRAINED, "trainer.precision=16-mixed", "output=other").err
    assert "select: trainer.precision=16-mixed is not used" in message
    assert "Not used" not in message


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["trainer.strategy=fsdp"], "nor shard parameters"),
        (["trainer.strategy=ddp_spawn"], "starts the ranks itself"),
        (["trainer.precision=bf16-true"], "ranked in float32"),
        (["trainer.strategy=ddp_find_unused_parameters_true", "model=svd"], "model=svd"),
        (["trainer.strategy=ddp_find_unused_parameters_true", "-m"], "cannot run under -m"),
        (["trainer.max_time=0:0:1:0", TIMER], "conflicts with a Timer"),
    ],
)
def test_unsupported_trainer_settings_are_refused_with_the_cause(cli, overrides, cause):
    assert cause in cli("train", *SMALL, *overrides, status=2).err
