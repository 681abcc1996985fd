"""`recframe audience`: the best users for an item."""

import sys
from collections.abc import Sequence

from rich import box
from rich.table import Table

from recframe.cli.inference import (
    add_data_arguments,
    add_output_arguments,
    create_run_parser,
    load_run,
)
from recframe.inference.options import DEFAULT_AUDIENCE_SIZE
from recframe.runtime.terminal import format_count, log_notice, sanitize_text, stdout_console
lazy from recframe.inference.sink import describe_destination


def audience(arguments: Sequence[str]) -> int:
    parser = create_run_parser("audience", "The best users for an item.")
    add = parser.add_argument
    add("item", metavar="ITEM", help="An id or a name.")
    meaning = f"The number of users. Default: {DEFAULT_AUDIENCE_SIZE}."
    add("-k", type=int, default=DEFAULT_AUDIENCE_SIZE, help=meaning)
    add("--include-seen", action="store_true", help="Also list users who already have the item.")
    meaning = "Where to score: cpu, cuda, or auto (default): a GPU only for many users."
    add("--device", default="auto", help=meaning)
    add_data_arguments(parser)
    add_output_arguments(parser)
    parsed = parser.parse_intermixed_args(arguments)

    run = load_run(parsed)
    members = run.audience(
        parsed.item,
        parsed.k,
        include_seen=parsed.include_seen,
        data=parsed.data,
        overrides=parsed.overrides,
    )
    if parsed.output:
        members.write(parsed.output, parsed.exact_ids, table=parsed.table)
        destination = describe_destination(parsed.output, parsed.table)
        log_notice(f"Wrote {format_count(len(members), 'user')} to {destination}")
    if parsed.json:
        members.write_json(sys.stdout)
    elif not parsed.output:
        catalogue = run.recommender.catalogue
        title = f"The audience for {catalogue.get_label(catalogue.indices[members.item])}"
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for name in ("rank", "user", "score"):
            table.add_column(name, justify="left" if name == "user" else "right", overflow="fold")
        for rank, (user, score) in enumerate(members, 1):
            table.add_row(str(rank), sanitize_text(user), f"{score:.3f}")
        stdout_console.print(sanitize_text(title), style="bold")
        stdout_console.print(table if members else "No user is left to list.")
    return 0
