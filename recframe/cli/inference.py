"""`recframe similar`, `recommend` and `export`, the commands that query a finished run."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from recframe.artifacts.guard import check_output_path, list_run_input_paths
from recframe.artifacts.run_directory import RunDirectory
from recframe.data.catalogue import Catalogue
from recframe.errors import UserError
from recframe.inference.options import (
    OPTIONS,
    FewItemKeys,
    ItemKeys,
    Option,
    TableSource,
    Texts,
    get_entry_type,
    parse_pairs,
)
from recframe.runtime.terminal import format_count, log_notice, sanitize_text, stdout_console
lazy from recframe.api.run import Run
lazy from recframe.inference.item_list import read_item_list
lazy from recframe.inference.lists import RankedLists, format_json
lazy from recframe.inference.sink import describe_destination
lazy from recframe.inference.suggestions import Suggestion
lazy from recframe.ingest.config import is_url

_DATA_HELP = "Read users' events here, not in the run's data."
_TABLE_HELP = "The database's table, whose rows are replaced in one transaction."


def similar(arguments: Sequence[str]) -> int:
    parser = create_run_parser("similar", "Items like an item, or bought together with it.")
    parser.add_argument("items", nargs="*", metavar="ITEM", help="Ids or names.")
    parser.add_argument("--all", action="store_true", help="Make a list for every item.")
    parser.add_argument("--together", action="store_true", help="List what is bought with it.")
    meaning = "Make one list for all of the items, not one for each."
    parser.add_argument("--combine", action="store_true", help=meaning)
    meaning = "Order one list for this user of the data. It implies --combine."
    parser.add_argument("--user", help=meaning)
    parser.add_argument("--data", type=_parse_location, metavar="FILE", help=_DATA_HELP)
    parsed = _parse_list_arguments(parser, arguments)
    if parsed.all == bool(parsed.items):
        raise UserError("Name some items, or give --all, but not both.")
    is_combined = parsed.combine or parsed.user is not None
    if parsed.all and is_combined:
        raise UserError("--combine and --user make one list, so name some items instead of --all.")
    if parsed.data and parsed.user is None:
        raise UserError("--data is for a user's events: use --user.")

    run = load_run(parsed)
    catalogue, items = run.recommender.catalogue, parsed.items or None
    options = read_list_options(parsed, OPTIONS, catalogue)
    if is_combined:
        resolved, histories = run.resolve_options(options.pop("k"), options), None
        indices = run.find_query_items(parsed.items)
        if parsed.user is not None:
            histories = run.read_user_histories(parsed.data, [parsed.user.strip()], (), resolved)[1]
        lists = RankedLists.from_items(
            run.recommender, indices, resolved, parsed.together, histories
        )
        labels = ["; ".join(map(catalogue.get_label, indices[0].tolist()))]
    else:
        lists = run.item_lists(items, together=parsed.together, **options)
        labels = [catalogue.get_label(catalogue.find(item)) for item in parsed.items]
    prefix = "Bought together with" if parsed.together else "More like"
    return _output_lists(lists, parsed, [f"{prefix} {label}" for label in labels] or None)


def recommend(arguments: Sequence[str]) -> int:
    parser = create_run_parser("recommend", "Items for a history, a user or all users.")
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--history", nargs="*", metavar="ITEM", help="Ids or names, oldest first.")
    subject.add_argument("--user", help="A user of the data, with all of their events.")
    subject.add_argument("--all", action="store_true", help="Every user of the data.")
    meaning = "With --all, rank on this Dask cluster, whose workers must see RUN."
    parser.add_argument("--scheduler", metavar="ADDRESS", help=meaning)
    add_data_arguments(parser)
    parsed = _parse_list_arguments(parser, arguments)
    if parsed.scheduler is not None and not parsed.all:
        raise UserError("--scheduler divides the users of --all among a cluster's workers.")
    reads_users = parsed.all or parsed.user is not None
    if not (reads_users or parsed.history or parsed.cart or parsed.attributes):
        parser.error("one of --history ITEM, --user, --all, --cart or --attributes is required")
    if not reads_users and (parsed.data or parsed.overrides):
        raise UserError("--data and data settings are for users' events: use --user or --all.")

    run = load_run(parsed)
    options = read_list_options(parsed, OPTIONS, run.recommender.catalogue)
    if not reads_users:
        histories = run.recommender.parse_histories([parsed.history or []])
        resolved = run.resolve_options(options.pop("k"), options)
        run.recommender.report_fallbacks(run.recommender.find_fallbacks(histories, resolved))
        lists = RankedLists.from_histories(run.recommender, [""], histories, resolved)
        return _output_lists(lists, parsed, ["For that history"])
    users = None if parsed.all else [parsed.user]
    lists = run.user_lists(
        users, data=parsed.data, overrides=parsed.overrides, scheduler=parsed.scheduler, **options
    )
    return _output_lists(lists, parsed, None if parsed.all else [f"For user {parsed.user}"])


def export(arguments: Sequence[str]) -> int:
    parser = create_run_parser("export", "Write the item vectors, each of length 1, to a file.")
    add, content = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    meaning = ".txt (word2vec), .npz or .parquet; or a postgresql:// URL, with --table"
    add("output", type=_parse_location, metavar="FILE", help=meaning)
    add("--table", metavar="NAME", help=_TABLE_HELP)
    meaning = "Write the factors, bias and query table that reproduce the model's scores."
    content("--scoring", action="store_true", help=meaning)
    content("--queries", action="store_true", help="Write each user's query for those factors.")
    add_data_arguments(parser)
    parser.set_defaults(device="cpu")
    parsed = parser.parse_intermixed_args(arguments)
    if not parsed.queries and (parsed.data or parsed.overrides):
        raise UserError("--data and data settings are for users' events: use --queries.")
    run = load_run(parsed)
    if parsed.queries:
        run.export_queries(
            parsed.output, table=parsed.table, data=parsed.data, overrides=parsed.overrides
        )
    else:
        run.export(parsed.output, scoring=parsed.scoring, table=parsed.table)
    return 0


def create_run_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"recframe {command}", description=description)
    parser.add_argument("run", metavar="RUN", help="A run's directory, such as outputs/latest.")
    return parser


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say where users' events are, and how to read them."""
    add = parser.add_argument
    add("--data", type=_parse_location, metavar="FILE", help=_DATA_HELP)
    meaning = "How to read users' events, if not as in training: data.user=Customer."
    add("overrides", nargs="*", default=[], metavar="data.KEY=VALUE", help=meaning)


def add_list_options(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    """Add --device, and a command-line option for each of the declarations `options`."""
    for name, option in options.items():
        value_type, meaning = option.value_type, option.help.replace("%", "%%")
        settings: dict[str, Any] = {"metavar": option.metavar}
        if value_type is bool:
            settings = {"action": "store_true"}
        elif value_type in (ItemKeys, TableSource):
            settings = {
                "type": Path if value_type is ItemKeys else _parse_location,
                "metavar": "FILE",
            }
            meaning += " The file has one per line." * (value_type is ItemKeys)
        elif value_type is FewItemKeys:
            settings |= {"action": "extend", "nargs": "+"}
        elif value_type is Texts or get_entry_type(option):
            settings["action"] = "append"
            meaning += " Repeatable."
        else:
            settings["type"] = value_type
            meaning += f" Default: {option.default}." * (option.default is not None)
        flag = option.flag or f"--{name.replace('_', '-')}"
        parser.add_argument(flag, dest=name, default=option.default, help=meaning, **settings)
    meaning = "Where to score: cpu, cuda, or auto (default): a GPU only for a large --all."
    parser.add_argument("--device", default="auto", help=meaning)


def read_list_options(
    parsed: argparse.Namespace, options: Mapping[str, Option], catalogue: Catalogue
) -> Any:
    """Return the values of `options` as Python takes them, with files of items read."""
    values = {}
    for name, option in options.items():
        value = getattr(parsed, name)
        if value is not None and option.value_type is ItemKeys:
            value = read_item_list(value, catalogue)
        elif value is not None and (entry_type := get_entry_type(option)):
            value = parse_pairs(name, value, entry_type)
        values[name] = value
    return values


def _parse_location(text: str) -> Path | str:
    return text if is_url(text) else Path(text)


def _parse_list_arguments(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> argparse.Namespace:
    add_list_options(parser, OPTIONS)
    add_output_arguments(parser)
    meaning = "Add a column of item names to CSV, Parquet or a table."
    parser.add_argument("--names", action="store_true", help=meaning)
    return parser.parse_intermixed_args(arguments)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    meaning = "Write a .csv, .parquet or .json file; or, with --table, to a database's URL."
    add("--output", type=_parse_location, metavar="FILE", help=meaning)
    add("--table", metavar="NAME", help=_TABLE_HELP)
    add("--exact-ids", action="store_true", help="In CSV, do not put ' before ids such as =A1.")
    add("--json", action="store_true", help="Print JSON, and nothing else.")


def load_run(parsed: argparse.Namespace) -> Run:
    """Load the run, after checking that the output would replace none of the command's inputs."""
    describe_destination(output := parsed.output, parsed.table)
    if isinstance(output, Path):
        paths = [v for key, v in vars(parsed).items() if isinstance(v, Path) and key != "output"]
        directory = RunDirectory(Path(parsed.run).expanduser())
        check_output_path(output, [*list_run_input_paths(directory), *paths])
    run = Run(parsed.run, parsed.device, mapped=True)
    if run.recommender.saved.synthetic:
        log_notice("This model was trained on synthetic data.")
    return run


def _output_lists(lists: RankedLists, parsed: argparse.Namespace, titles: list[str] | None) -> int:
    """Write `lists` to --output, or print them: as JSON, as tables under `titles`, or as CSV."""
    if parsed.output:
        lists.write(parsed.output, parsed.names, parsed.exact_ids, table=parsed.table)
        destination = describe_destination(parsed.output, parsed.table)
        log_notice(f"Wrote {format_count(len(lists.ids), 'list')} to {destination}")
    if parsed.json and titles and len(titles) == 1:
        print(format_json(next(iter(lists))[1]))
    elif parsed.json:
        lists.write_json(sys.stdout)
    elif titles and not parsed.output:
        for title, (_, suggestions) in zip(titles, lists, strict=True):
            stdout_console.print(sanitize_text(title), style="bold")
            table = suggestions and _build_table(suggestions, lists.recommender.catalogue)
            stdout_console.print(table or "No item is left to suggest.")
    elif not parsed.output:
        lists.write_csv(sys.stdout, parsed.names, parsed.exact_ids)
    return 0


def _build_table(suggestions: Sequence[Suggestion], catalogue: Catalogue) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("rank", justify="right")
    table.add_column("item", overflow="fold")
    if has_names := any(suggestion.name for suggestion in suggestions):
        table.add_column("name", overflow="fold")
    table.add_column("score", justify="right", overflow="fold")
    if suggestions[0].because is not None:
        table.add_column("because", overflow="fold")
    for rank, suggestion in enumerate(suggestions, 1):
        item, name, score = suggestion
        cells = [item, name or "", f"{score:.3f}"] if has_names else [item, f"{score:.3f}"]
        if suggestion.because is not None:
            reasons = (catalogue.indices[reason] for reason in suggestion.because)
            cells.append("; ".join(map(catalogue.get_label, reasons)))
        table.add_row(str(rank), *map(sanitize_text, cells))
    return table
