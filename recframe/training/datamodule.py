"""The data of one fit, as Lightning's callbacks and modules see it."""

from typing import Any

from pytorch_lightning import LightningDataModule, LightningModule
from torch.utils.data import BatchSampler

from recframe.nn.blocks import BlockModule
from recframe.training.base_job import BaseFitJob

_STEPS_PER_BATCH = 16


class StageDataModule(LightningDataModule):
    """`trainer.datamodule` during `job.train`. It holds no test event.

    The module's own `train_dataloader` and `val_dataloader` supply the batches, because each model
    samples its own on the device.

    Attributes:
        name: The stage, and the member within it, such as `select` or `refit/cbow`.
        train: The training histories. Under DDP with shards, they are complete only on rank 0.
        catalogue: The item table, whose row `i` describes the item `i` of `train`.
        holdout: The validation users' histories and targets. None in the refit.
    """

    def __init__(self, module: LightningModule, job: BaseFitJob) -> None:
        super().__init__()
        self.name, self.train = job.name, job.histories
        self.catalogue, self.holdout = job.catalogue, job.holdout
        self._module: Any = module
        # With the module's bound methods, Lightning detects which of the two it has overridden.
        self.train_dataloader = module.train_dataloader  # type: ignore[method-assign]
        self.val_dataloader = module.val_dataloader  # type: ignore[method-assign]
        if _can_group_steps(module, job):
            self._group_steps()

    def _group_steps(self) -> None:
        """Make a batch of several steps: Lightning's loop takes longer than a GPU's small step."""
        module, run_step = self._module, self._module.training_step
        module.training_step = lambda steps: {"step_losses": [run_step(step) for step in steps]}
        self.train_dataloader = lambda: BatchSampler(  # type: ignore[method-assign]
            module.train_dataloader(), _STEPS_PER_BATCH, drop_last=False
        )

    def teardown(self, stage: str) -> None:
        vars(self._module).pop("training_step", None)


def _can_group_steps(module: LightningModule, job: BaseFitJob) -> bool:
    config = job.trainer
    observes_batches = job.callbacks or config.profiler or config.is_distributed
    counts_batches = config.max_steps >= 0 or config.limit_train_batches
    is_capturable = isinstance(module, BlockModule) and module.capturable
    return is_capturable and not observes_batches and not counts_batches
