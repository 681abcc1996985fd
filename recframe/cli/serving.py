"""`recframe serve`."""

import argparse
import gc
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

lazy import torch

from recframe.abtesting.assignment import TrafficSplit
from recframe.cli.inference import add_data_arguments, add_list_options
from recframe.errors import UserError, create_missing_extra_error
from recframe.inference.options import OPTIONS
from recframe.runtime.terminal import log_notice
lazy from recframe.store.database import open_database
lazy from recframe.store.events import EventStore

# `approximate` is also a request's field: the server's option builds the indexes.
_SERVER_OPTIONS = {
    name: option
    for name, option in OPTIONS.items()
    if option.scope == "server" or name == "approximate"
}


def serve(arguments: Sequence[str]) -> int:
    parsed = _create_parser().parse_intermixed_args(arguments)
    split = _parse_split(parsed)
    for flag, count in (("--queue", parsed.queue), ("--threads", parsed.threads)):
        if count is not None and count < 1:
            raise UserError(f"{flag} must be at least 1, not {count}.")
    if not 1 <= parsed.keep_alive <= 86_400:
        raise UserError(f"--keep-alive must be from 1 to 86400 seconds, not {parsed.keep_alive}.")
    if not 0 < parsed.impression_days <= 3650:
        raise UserError(
            f"--impression-days must be above 0 and at most 3650, not {parsed.impression_days}."
        )
    if split and parsed.store is None:
        log_notice("Without --store, nothing is recorded, so the variants cannot be compared.")
    try:  # not a lazy import, which would fail at an arbitrary later line
        from recframe.server import access, app, service
        from recframe.server.variants import Variants
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("recframe serve", "serve") from error

    listener, policy = access.bind_socket(parsed.host, parsed.port)
    # Leave half of the cores for HTTP, and for loading the next model.
    torch.set_num_threads(parsed.threads or max(1, torch.get_num_threads() // 2))
    gc.freeze()  # exclude the imported modules from garbage collections
    sources = service.Sources(
        run=split.variants[0].run if split else Path(parsed.run).expanduser(),
        data=parsed.data,
        item_file=parsed.item_file,
        device=parsed.device,
        approximate=parsed.approximate,
        overrides=parsed.overrides,
        item_column=parsed.item_column,
    )
    with listener, ExitStack() as stack:
        database = None if parsed.store is None else open_database(parsed.store)
        if database:
            store = stack.enter_context(EventStore(database, parsed.impression_days))
            sources = replace(sources, store=store)
        variants = Variants(sources, split, database)
        application = app.Application(variants, policy, parsed.queue)
        log_notice(f"Serving {variants.describe()} at {access.start_listening(listener)}")
        with variants.run_in_background(parsed.follow):
            app.run_server(application, listener, parsed.keep_alive)
    return 0


def _parse_split(parsed: argparse.Namespace) -> TrafficSplit | None:
    """Return the split of --variant, if there is one. Data settings then begin at `parsed.run`."""
    if not parsed.variant:
        if parsed.run is None:
            raise UserError("Give RUN, or --variant NAME=RUN:PERCENT for each variant.")
        if parsed.experiment is not None:
            raise UserError("--experiment names the experiment between the runs of --variant.")
        return None
    if parsed.run is not None:
        if "=" not in parsed.run:
            raise UserError(f"Give RUN or --variant, not both. RUN is {parsed.run!r}.")
        parsed.overrides = [parsed.run, *parsed.overrides]
    return TrafficSplit.parse(parsed.variant, parsed.experiment)


def _create_parser() -> argparse.ArgumentParser:
    description = "Answer HTTP requests for lists, and show them on a page."
    parser = argparse.ArgumentParser("recframe serve", description=description)
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN", help="A run's directory, such as outputs/latest.")
    add_data_arguments(parser)
    add_list_options(parser, _SERVER_OPTIONS)
    add(
        "--store",
        metavar="URL",
        help="Keep events in this database: sqlite:///FILE or postgresql://USER@HOST/DATABASE.",
    )
    add(
        "--impression-days",
        type=float,
        default=30,
        metavar="DAYS",
        help="How long the store keeps an impression (30).",
    )
    add(
        "--variant",
        action="append",
        metavar="NAME=RUN:PERCENT",
        help="Instead of RUN: serve this run to a share of the users. The first is the control.",
    )
    add(
        "--experiment",
        metavar="NAME",
        help="The experiment's name. Each name has its own split of the users, and its own data.",
    )
    add("--follow", action="store_true", help="Reload when RUN, its log or the item file changes.")
    add(
        "--host",
        default="127.0.0.1",
        help="The address to listen on (127.0.0.1). Any but loopback needs $RECFRAME_TOKEN.",
    )
    add("--port", type=int, default=8000, help="The port (8000). 0 selects a free one.")
    add("--queue", type=int, default=512, metavar="N", help="The request queue's capacity (512).")
    add("--threads", type=int, metavar="N", help="Threads for scoring (half of the cores).")
    add(
        "--keep-alive",
        type=int,
        default=650,  # load balancers' idle timeouts are usually 60 s, and 600 s on Google Cloud
        metavar="SECONDS",
        help="The idle timeout of a connection (650). Keep it above your proxy's.",
    )
    return parser
