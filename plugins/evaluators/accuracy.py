"""HR, recall, NDCG, MRR, precision and MAP at every k, against the whole catalogue."""

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import Evaluator, NoConfig, Trial, compute_accuracy, register


@register
class Accuracy(Evaluator[NoConfig]):
    covers_new_users = True

    def evaluate(self, trial: Trial) -> dict[str, NDArray[np.float64]]:
        metrics = compute_accuracy(trial.top, trial.targets, trial.ks)
        groups: dict[str, NDArray[np.bool_]] = {}
        is_trained = trial.train.find_occurring_items()
        if not trial.hide_seen and len(trial.histories.items):
            # Repeat purchases are far easier to predict, and would mask the results on new items.
            is_repeat = trial.targets.match_events(trial.histories.seen)
            groups |= {"repeat": is_repeat, "new": ~is_repeat}
        if not is_trained.all():  # the model may recommend items without training events
            groups["cold"] = ~np.append(is_trained, False)[trial.targets.items]
        for group, is_in_group in groups.items():
            targets = trial.targets.filter_events(is_in_group)
            group_metrics = compute_accuracy(trial.top, targets, trial.ks)
            metrics |= {f"{group}_{name}": values for name, values in group_metrics.items()}
        return metrics
