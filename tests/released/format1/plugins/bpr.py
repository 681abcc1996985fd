from dataclasses import dataclass

import torch
from pytorch_lightning import LightningModule
from torch.utils.data import DataLoader

from recframe.plugin import Factors, Model, register, setting


@dataclass
class BprConfig:
    dim: int = setting(64, "Length of a vector.", at_least=1)
    lr: float = setting(0.02, "Adam's learning rate.", above=0)
    epochs: int = setting(30, "Most epochs.", at_least=1)
    batch: int = setting(512, "Events in a step.", at_least=1)


class Pairwise(LightningModule):
    def __init__(self, config, train):
        super().__init__()
        self.config = config
        self.users = torch.nn.Parameter(0.01 * torch.randn(train.n_users, config.dim))
        self.items = torch.nn.Parameter(0.01 * torch.randn(train.n_items, config.dim))
        self.events = torch.stack(
            [torch.tensor(train.users[train.rows]), torch.tensor(train.items)], 1
        )

    def train_dataloader(self):
        return DataLoader(self.events, self.config.batch, shuffle=True)

    def training_step(self, events):
        users, liked = events.unbind(1)
        others = torch.randint_like(liked, len(self.items))
        gaps = self.items.index_select(0, liked) - self.items.index_select(0, others)
        margins = (self.users.index_select(0, users) * gaps).sum(1)
        return -torch.nn.functional.logsigmoid(margins).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.config.lr)


@register
class Bpr(Model[BprConfig]):
    per_user = True  # user ids are saved, and unknown users get the most popular items
    distributed = True  # trainer=ddp may share out its batches

    @classmethod
    def fit(cls, config, train, job):
        module = Pairwise(config, train)
        return job.train(module, lambda: cls(config, module.state_dict()))

    def score(self, batch):
        return Factors(self.weights["users"][batch.users], self.weights["items"])

    def item_vectors(self):
        return self.weights["items"]
