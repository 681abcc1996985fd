"""load and split -> select -> refit -> save -> test"""

import sys
from dataclasses import replace
from typing import NoReturn

from recframe.artifacts.links import move_link
from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel
from recframe.config.resolved import ResolvedConfig
from recframe.data.log import Log
from recframe.errors import UserError
from recframe.pipeline.fitting import Fitter, Stopwatch
from recframe.pipeline.loading import Events, load_for_training
from recframe.pipeline.recording import check_output, record_run
from recframe.pipeline.results import Results
from recframe.reporting.summary import show_summary
from recframe.runtime.terminal import stderr_console
from recframe.training.devices import explain_gpu_memory_errors
from recframe.training.distributed import Distributed
from recframe.training.extensions import check_extensions
from recframe.training.job import FitJob


def train(config: ResolvedConfig, log: Events = None) -> RunDirectory:
    """Train, save and test a model. `log` holds a frame's events, or a sweep's prepared data."""
    ranks = Distributed(config.run.trainer)
    if ranks.rank > 0:
        run_worker(config, ranks)
    check_output(config)
    check_extensions(config.run.logger, config.run.callbacks)
    stopwatch, from_memory = Stopwatch(), isinstance(log, Log)
    with stopwatch("load"):
        data, log_sample = load_for_training(config, log)
    del log
    show_summary(config, data, ranks.describe())
    fitter = Fitter(config, data, ranks)

    with record_run(config, data, log_sample, from_memory) as (run, loggers):
        results = Results(config, data, fitter.device, details=fitter.details)
        with ranks.launch(f"Continue with {run.resume_override}"):
            model, results.valid = fitter.select_and_refit(config.model, run, loggers, stopwatch)
        fitter.report_unused_settings()
        if not run.model.exists():  # a resumed run may have saved it already
            fitter.to_saved_model(model).save(run.model)
        del model
        saved = SavedModel.load(run.model, fitter.device)  # so the tested model is the saved one
        with stopwatch("evaluate"):
            results.test = fitter.test_saved_model(saved)
            results.baselines = fitter.fit_and_test_baselines(run)
        results.send_to_loggers(loggers, saved)
        results.save(run, saved.model.config, stopwatch.seconds)
    move_link(config.run.link, run)
    return run


def run_worker(config: ResolvedConfig, ranks: Distributed) -> NoReturn:
    """Under DDP, run the fits that rank 0 sends. A worker reads no data and has no loggers."""
    stderr_console.quiet = True
    try:
        with ranks.launch(), explain_gpu_memory_errors(vars(config.model.config)):
            for arguments, settings in ranks.receive_messages():
                job = FitJob(**arguments, ranks=ranks, callbacks=config.run.callbacks)
                job.fit_and_tune(config.model.plugin, replace(config.model.config, **settings))
                del arguments, job  # free the shard's files before the next ones arrive
    except UserError:  # rank 0 reports it
        sys.exit(2)
    sys.exit(0)
