"""`recframe.train`, `evaluate`, `update`, `promote` and `rollback`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recframe.api.events import Events, is_path
from recframe.api.run import Run
from recframe.artifacts.links import promote_run, roll_back_link
from recframe.artifacts.run_directory import RunDirectory, find_finished_run
from recframe.config.compose import ConfigComposer
from recframe.config.overrides import get_override_key
from recframe.config.recorded import resolve_evaluation_config, resolve_update_config
from recframe.config.resolved import ResolvedConfig
from recframe.config.schema import EvaluateConfig, UpdateConfig
from recframe.errors import UserError
from recframe.ingest.config import IN_MEMORY
from recframe.ingest.locations import use_entity_frames
from recframe.pipeline.evaluate import evaluate as evaluate_run
from recframe.pipeline.train import train as train_run
from recframe.pipeline.update import update as update_run
from recframe.reporting.tables import show_results
from recframe.runtime.terminal import stderr_console, stdout_console
from recframe.settings import build_config
from recframe.training.seeding import preserve_random_state

type PathLike = str | os.PathLike[str]


def train(
    data: Events = None,
    model: str | None = None,
    overrides: Sequence[str] = (),
    *,
    items: Events = None,
    users: Events = None,
    output: PathLike | None = None,
    quiet: bool = False,
) -> Run:
    """Train, evaluate and save a model, as `recframe train` does.

    Args:
        data: The events, as a pandas, Polars or Arrow frame or a path. None leaves it to
            `overrides`.
        model: The model's name, such as "item2vec". None selects the default.
        overrides: Settings as on the command line: `["model.dim=64", "data.user=CustomerID"]`.
        items: The item table, as a frame or a path.
        users: The user table, as a frame or a path. `data.user_features` names its columns.
        output: The run's directory. None creates one in outputs/.
        quiet: Print nothing.

    Returns:
        The finished run.

    Raises:
        UserError: A setting or the data is invalid, or `output` is in use.
    """
    settings = _build_overrides(overrides, data, items, users, model=model, output=output)
    frame, item_frame, user_frame = map(_get_frame, (data, items, users))
    if frame is not None and not {"data", "resume"} & set(map(get_override_key, settings)):
        settings.insert(0, "data=events")
    resolved = ConfigComposer("train").resolve_config(settings)
    if resolved.run.trainer.is_distributed:
        raise UserError(
            "trainer=ddp starts its command again for each process. Use `recframe train`."
        )
    with _isolate_call(quiet), use_entity_frames(item_frame, user_frame):
        log = None if frame is None else resolved.data.create().read_frame(frame)
        run = train_run(resolved, log)
        show_results(run.read_metrics())
    return Run(run.path, frame=frame, item_frame=item_frame, user_frame=user_frame)


def evaluate(
    run: Run | PathLike,
    overrides: Sequence[str] = (),
    *,
    data: Events = None,
    items: Events = None,
    users: Events = None,
    output: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Test a saved model, as `recframe evaluate` does.

    Args:
        run: A finished run, or its directory.
        overrides: Settings as on the command line, such as `["ks=[50]", "against=RUN"]`.
        data: The run's events or, with `split.test_from`, that log with later events, as a frame
            or a path. None selects the run's source.
        items: The item table, as a frame or a path. None selects the run's.
        users: The user table, likewise.
        output: The directory for the results. None creates one in outputs/.
        quiet: Print nothing.

    Returns:
        The content of the new metrics.json. With `against`, the key "against" holds the other
        run's.

    Raises:
        UserError: A setting is invalid, or the data is not what the run was trained on.
    """
    config, frame, item_frame, user_frame = _compose_config(
        "evaluate", EvaluateConfig, run, overrides, data, items, users, output
    )
    with _isolate_call(quiet), use_entity_frames(item_frame, user_frame):
        log = _read_frame(frame, config, resolve_evaluation_config)
        results = [directory.read_metrics() for directory in evaluate_run(config, log)]
        for metrics in results:
            show_results(metrics)
    return results[0] | ({"against": results[1]} if config.against else {})


def update(
    run: Run | PathLike,
    data: Events = None,
    overrides: Sequence[str] = (),
    *,
    items: Events = None,
    users: Events = None,
    output: PathLike | None = None,
    quiet: bool = False,
) -> Run:
    """Train a saved model further into a new run, as `recframe update` does.

    Args:
        run: A finished run, its directory, or a link to it, which is then moved.
        data: The whole log, with old and new events, as a frame or a path. None selects the
            run's source.
        overrides: Settings as on the command line, such as `["link=live", "shortfall=0.05"]`.
        items: The item table, as a frame or a path. None selects the run's.
        users: The user table, likewise.
        output: The new run's directory. None creates one in outputs/.
        quiet: Print nothing.

    Returns:
        The new run.

    Raises:
        GateFailed: The new run is saved in the error's `run`, but no link was moved.
        UserError: A setting or the data is invalid, or the link cannot be written.
    """
    config, frame, item_frame, user_frame = _compose_config(
        "update", UpdateConfig, run, overrides, data, items, users, output
    )
    with _isolate_call(quiet), use_entity_frames(item_frame, user_frame):
        log = _read_frame(frame, config, resolve_update_config)
        path = update_run(config, log).path
        return Run(path, frame=frame, item_frame=item_frame, user_frame=user_frame)


def promote(run: Run | PathLike, link: PathLike) -> Run:
    """Point a link at a run, whatever the gate's result.

    Args:
        run: A finished run, or its directory.
        link: The symbolic link to create or move.

    Returns:
        The promoted run.

    Raises:
        UserError: The run is unfinished or damaged, or `link` is not a link to a run.
    """
    promote_run(RunDirectory(run.folder if isinstance(run, Run) else Path(run)), Path(link))
    return run if isinstance(run, Run) else Run(run)


def rollback(link: PathLike) -> Run:
    """Point a link back at its previous run. Each further call goes back by one more.

    Args:
        link: A symbolic link to a run.

    Returns:
        The run that `link` now points to.

    Raises:
        UserError: `link` is not a symbolic link, or has no usable earlier run.
    """
    return Run(roll_back_link(Path(link)).path)


def _compose_config[Config](
    command: str,
    schema: type[Config],
    run: Run | PathLike,
    overrides: Sequence[str],
    data: Events,
    items: Events,
    users: Events,
    output: PathLike | None,
) -> tuple[Config, Any, Any, Any]:
    """Return the config of a command on a saved run, and its event, item and user frames."""
    if isinstance(run, Run):
        keys = set(map(get_override_key, overrides))
        data = run.frame if data is None and "data.path" not in keys else data
        items = run.item_frame if items is None and "data.item_file" not in keys else items
        users = run.user_frame if users is None and "data.user_file" not in keys else users
        run = run.folder
    composer = ConfigComposer(command)
    settings = composer.rewrite(
        _build_overrides(overrides, data, items, users, run=run, output=output)
    )
    config = build_config(schema, composer.compose_values(settings))
    return config, _get_frame(data), _get_frame(items), _get_frame(users)


def _read_frame(frame: Any, config: Any, resolve: Callable[..., ResolvedConfig]) -> Any:
    """Return the log of `frame`, if there is one, read with the settings of `config.run`."""
    if frame is None:
        return None
    return resolve(config, find_finished_run(config.run)).data.create().read_frame(frame)


def _build_overrides(
    overrides: Sequence[str], data: Events, items: Events, users: Events, **values: PathLike | None
) -> list[str]:
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list: write overrides={overrides.split()}.")
    values["data.path"] = data if is_path(data) else None
    values["data.item_file"] = items if _get_frame(items) is None else IN_MEMORY
    values["data.user_file"] = users if _get_frame(users) is None else IN_MEMORY
    settings = [f"{key}={os.fspath(value)}" for key, value in values.items() if value is not None]
    return [*settings, *overrides]


def _get_frame(source: Events) -> Any:
    return None if is_path(source) else source


@contextmanager
def _isolate_call(quiet: bool) -> Iterator[None]:
    """Preserve the caller's random state and, if `quiet`, suppress terminal output."""
    was_quiet = stdout_console.quiet, stderr_console.quiet
    stdout_console.quiet = stderr_console.quiet = quiet
    try:
        with preserve_random_state():
            yield
    finally:
        stdout_console.quiet, stderr_console.quiet = was_quiet
