"""GRU4Rec's loss."""

from torch import Tensor

from recframe.nn.negatives import ItemSoftmax
from recframe.nn.sequences import SequenceModule, Step
from recframe.plugin import Histories

from .config import Gru4recConfig
from .network import Network


class Gru4recModule(SequenceModule[Network]):
    capturable = True

    def __init__(self, config: Gru4recConfig, train: Histories) -> None:
        super().__init__(Network(config, train.n_items), train, config)
        self.softmax = ItemSoftmax(train.counts(), config.negatives, config.exponent)

    def compute_losses(self, step: Step) -> Tensor:
        items, next_items, packed = step
        states = self.network(items, packed)  # [events, dim]
        return self.softmax.forward(states, next_items, self.network.items, self.network.bias)
