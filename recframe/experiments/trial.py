"""One trial of a search, in its own process."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from optuna import TrialPruned

from recframe.artifacts.atomic import write_json
from recframe.artifacts.job_directory import TrialDirectory
from recframe.config.resolved import ResolvedConfig
from recframe.errors import DivergenceError, UserError
from recframe.evaluation.metrics import parse_cutoff
from recframe.experiments.shared_data import DataFile
from recframe.experiments.study import Pruner, TrialResult
from recframe.pipeline.loading import load_data
from recframe.training.config import ProbesConfig
lazy from recframe.pipeline.fitting import Fitter
lazy from recframe.training.devices import explain_gpu_memory_errors, get_device_name


def run_trial(finished: Sequence[TrialResult], config: ResolvedConfig, data_file: DataFile) -> None:
    """Fit on the training events and score on the validation events, pruning against `finished`.

    The stage that holds the test events is never built.
    """
    start_time, directory = time.perf_counter(), TrialDirectory(Path(str(config.run.output)))
    data, metric = load_data(config, data_file.load()), config.run.validation.metric
    if not len(data.selection.holdout):
        raise UserError("A search needs users to validate on, and this split leaves none.")
    has_vectors = config.model.plugin.has_vectors(config.model.config)
    for evaluator in config.evaluators:  # only the winner runs them, but fail early
        evaluator.create().check(data.selection.catalogue, has_vectors)
    run = replace(config.run, ks=[parse_cutoff(metric)], probes=ProbesConfig(count=0))
    fitter, pruner = Fitter(replace(config, run=run, evaluators=[]), data), Pruner(finished)
    try:
        with explain_gpu_memory_errors(asdict(config.model.config)):
            model = fitter.select(config.model, directory, after_epoch=pruner.report)
            score = fitter.compute_metrics(model, data.selection).means[metric]
        result = TrialResult("finished", score, pruner.curve)
    except TrialPruned:
        result = TrialResult("pruned", curve=pruner.curve)
    except DivergenceError as error:
        result = TrialResult("diverged", cause=str(error))
    seconds = round(time.perf_counter() - start_time, 2)
    result = replace(result, seconds=seconds, device=get_device_name(fitter.device))
    write_json(directory.metrics, asdict(result))
