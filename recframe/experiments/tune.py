"""`recframe tune`: propose trials as others end, then test each search's winner."""

import json
import math
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from recframe.artifacts.atomic import remove_path, write_json
from recframe.artifacts.job_directory import find_job_directory
from recframe.config.grid import SweepGrid
from recframe.config.search import DEFAULT_TRIAL_COUNT, Params, Search, TuneConfig, format_range
from recframe.errors import UserError
from recframe.experiments.grid import finish_sweep, open_grid_sweep
from recframe.experiments.study import SearchTrial, Study
from recframe.experiments.sweep import Sweep
from recframe.experiments.trial import run_trial
from recframe.runtime.environment import extract_passwords, redact_secrets
from recframe.runtime.terminal import format_count, log_notice, sanitize_text, stdout_console

_BASELINE_KEYS = ("baselines", "repeat_baselines", "time_baselines")
_KEYS_UNUSED_BY_TRIALS = ("ks", "evaluator", "evaluators", "probes", *_BASELINE_KEYS)
_MAX_FAILURE_COUNT = 10  # of a search without a finished trial


def run_searches(
    grid: SweepGrid, searches: Sequence[Search], config: TuneConfig, train_command: Sequence[str]
) -> bool:
    """Run `searches`, and return whether each has a winner whose test runs all finished.

    `train_command` starts the printed commands that reproduce the winners.
    """
    # Concurrent trials cannot learn from each other, so by default at most a third run at once.
    trial_count = DEFAULT_TRIAL_COUNT if config.trials is None else config.trials
    job_count = grid.launcher.jobs or max(2, math.ceil(trial_count / 3))
    with open_grid_sweep(grid) as sweep:
        configs = [search.default_config for search in searches]
        sweep.preload(configs, [run_trial.__module__])
        tuners = [Tuner(sweep, search, config) for search in searches]
        sweep.start(configs, f"Searching in {sweep.directory}", job_count)
        target_count = _compute_target_count(tuners, config.trials)
        final_runs = []
        for tuner in tuners:
            tuner.run_trials(target_count)
            if tuner.study.best:
                final_runs += tuner.search.list_final_runs(tuner.study.best.params, config.seeds)
        if final_runs:
            log_notice(
                f"\nTesting the best on validation, in {format_count(len(final_runs), 'run')}"
            )
            sweep.run_jobs(final_runs)
        for tuner in tuners:
            remove_path(tuner.budget_path)
        if not final_runs:
            raise UserError(tuners[0].describe_failure())
        fixed_settings = grid.get_fixed_settings()
        fixed_settings.pop("seed", None)  # tune.seeds counts up from it
        has_succeeded = finish_sweep(sweep, fixed_settings, grid.first.run.link)
    for tuner in tuners:
        lines = map(sanitize_text, tuner.format_report(train_command))
        stdout_console.print("\n" + "\n".join(lines), soft_wrap=True)
    return has_succeeded and all(tuner.study.best for tuner in tuners)


class Tuner:
    """Runs the trials of one search."""

    def __init__(self, sweep: Sweep, search: Search, config: TuneConfig) -> None:
        self.sweep, self.search, self.config = sweep, search, config
        # Trials belong to one search if they have the same data, code and unsearched settings.
        ignored_keys = [*search.ranges, *_KEYS_UNUSED_BY_TRIALS]
        search_id = sweep.compute_job_id(search.default_config, ignored_keys)
        path = find_job_directory(
            sweep.directory.absolute() / "trials", search.label, search_id
        ).path
        self.study = Study(path, search.ranges, search.default_config.run.seed)
        self.metric = search.default_config.run.validation.metric
        self.budget_path = path / "budget.json"  # exists until the winners have been tested
        if not self.study.best:  # retry: the cause is outside the settings, and may be fixed
            for trial in self.study.list_trials("failed"):
                remove_path(trial.directory.failure)
                self.study.reload_trial(trial.directory.path)

    @property
    def ended_count(self) -> int:
        return len(self.study.list_trials()) - len(self.study.list_trials("unfinished"))

    def propose_params(self) -> Params | None:
        def is_valid(params: Params) -> bool:
            try:
                self.search.resolve_trial_config(params)
            except UserError:
                return False
            return True

        return self.study.propose_params(self.search.defaults, is_valid)

    def run_trials(self, target_count: float) -> None:
        """Run until `target_count` trials have ended, time is up or the ranges are exhausted."""
        self._print_header()
        executor, interrupted = self.sweep.executor, self.study.list_trials("unfinished")
        deadline = time.monotonic() + 60 * (self.config.minutes or math.inf)
        running_count, is_exhausted = 0, False
        while True:
            while not is_exhausted and running_count < executor.resources.job_count:
                started_count = self.ended_count + running_count
                is_late = started_count and time.monotonic() > deadline
                if started_count >= target_count or is_late or self._has_only_failures():
                    break
                if interrupted:
                    self._submit_trial(interrupted.pop(0))
                elif (params := self.propose_params()) is not None:
                    self._submit_trial(self.study.add_trial(params))
                else:
                    is_exhausted = True
                    break
                running_count += 1
            if not running_count:
                break
            trial = self.study.reload_trial(executor.wait().path)
            running_count -= 1
            remove_path(trial.directory.checkpoints)
            self.study.save_table(self.metric)
            self._print_progress(trial, target_count)
        if is_exhausted and self.search.ranges:
            log_notice("Every setting in these ranges has been tried.")

    def format_report(self, train_command: Sequence[str]) -> Iterator[str]:
        if (best := self.study.best) is None:
            yield from self.describe_failure().splitlines()
            return
        states = Counter(trial.result.state for trial in self.study.list_trials())
        counts = ", ".join(f"{count} {state}" for state, count in states.items())
        yield (
            f"{redact_secrets(self.search.label)}: trial {best.number} was the best, with "
            f"validation {self.metric.upper()} {best.result.score:.4f} ({counts})."
        )
        directory = self.sweep.directory / "trials" / self.study.directory.name
        yield f"The trials are in {directory / 'trials.csv'}"
        thread_count = self.sweep.executor.resources.thread_count
        note = f" (to the last digit, with OMP_NUM_THREADS={thread_count})"
        yield f"To reproduce the winner{note if best.result.device == 'cpu' else ''}:"
        arguments = self.search.format_train_arguments(best.params, self.config.seeds)
        yield "  " + shlex.join([*train_command, *map(_conceal_password, arguments)])

    def describe_failure(self) -> str:
        text = f"No trial of {redact_secrets(self.search.label)} has finished."
        for trial in self.study.list_trials("failed", "diverged")[:1]:
            text += f" {trial.result.cause}"
            if trial.directory.log.exists():
                text += f"\nIts log is {trial.directory.log}"
        return text

    def _submit_trial(self, trial: SearchTrial) -> None:
        finished = self.study.list_trials("finished") if self.config.prune else []
        task = partial(run_trial, [other.result for other in finished])
        config = self.search.resolve_trial_config(trial.params)
        self.sweep.executor.submit([self.sweep.create_job(trial.directory, config, task)])

    def _has_only_failures(self) -> bool:
        return not self.study.best and len(self.study.list_trials("failed")) >= _MAX_FAILURE_COUNT

    def _print_header(self) -> None:
        title = f"\n{self.search.label}, on validation {self.metric.upper()}"
        if self.ended_count:
            title += f", with {format_count(self.ended_count, 'trial')} from before"
        lines = [f"  {key}={format_range(values)}" for key, values in self.search.ranges.items()]
        log_notice(
            "\n".join([title, *(lines or ["  It has no range to search, so it gets one trial."])])
        )

    def _print_progress(self, trial: SearchTrial, target_count: float) -> None:
        result, progress = trial.result, str(self.ended_count)
        if target_count < math.inf:
            progress = f"{progress:>{len(str(target_count))}}/{target_count}"
        if result.state == "finished":
            outcome = f"{result.score:.4f} in {result.seconds:.1f} s"
            outcome += ", the best so far" if trial == self.study.best else ""
        elif result.state == "pruned":
            outcome = f"pruned after epoch {result.curve[-1][0]}"
        elif result.state == "diverged":
            outcome = "diverged"
        else:
            outcome = "failed. " + str(result.cause).partition("\n")[0]
        params = (f" {key.removeprefix('model.')}={value}" for key, value in trial.params.items())
        log_notice(sanitize_text(f"[{progress}] trial {trial.number}{''.join(params)}: {outcome}"))


def _compute_target_count(tuners: Sequence[Tuner], trial_count: int | None) -> float:
    """Return the number of trials that every search must reach, earlier commands included.

    An interrupted command's target is kept. Otherwise the search with the fewest trials gets
    `trial_count` more, and the others get as many as make the numbers equal.
    """
    if trial_count is None:
        return math.inf
    paths = [tuner.budget_path for tuner in tuners]
    budgets = [json.loads(path.read_bytes()) for path in paths if path.exists()]
    targets = [budget["goal"] for budget in budgets if budget["trials"] == trial_count]
    if not targets:
        counts = [
            tuner.ended_count
            for tuner in tuners
            if not tuner.ended_count or tuner.propose_params() is not None
        ]
        targets = [min(counts, default=0) + trial_count, *counts] if trial_count else [0]
    for path in paths:
        write_json(path, {"trials": trial_count, "goal": max(targets)})
    return int(max(targets))


def _conceal_password(override: str) -> str:
    """Replace a password that was typed literally with an `${oc.env:NAME}` expression."""
    key, separator, value = override.partition("=")
    return key + separator + extract_passwords(key.lstrip("+"), value)
