from dataclasses import dataclass

import numpy as np

from recframe.plugin import Evaluator, register, setting


@dataclass
class BlockbustersConfig:
    top: int = setting(100, "How many of the most frequent items count.", at_least=1)


@register
class Blockbusters(Evaluator[BlockbustersConfig]):
    def evaluate(self, trial):
        frequent = np.argsort(-trial.train.counts(), kind="stable")[: self.config.top]
        return {f"blockbusters@{k}": np.isin(trial.top[:, :k], frequent).mean(1) for k in trial.ks}
