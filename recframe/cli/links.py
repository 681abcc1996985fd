"""`recframe promote` and `recframe rollback`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from recframe.artifacts.links import promote_run, read_link_target, roll_back_link
from recframe.artifacts.run_directory import RunDirectory
from recframe.cli import COMMANDS
from recframe.runtime.terminal import sanitize_text, stdout_console


def promote(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("recframe promote", description=COMMANDS["promote"][1])
    parser.add_argument("run", type=Path, metavar="RUN", help="the directory of a finished run")
    parser.add_argument("--link", type=Path, required=True, help="the link to move, such as live")
    options = parser.parse_args(arguments)
    promote_run(RunDirectory(options.run), options.link)
    _print_target(options.link)
    return 0


def rollback(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("recframe rollback", description=COMMANDS["rollback"][1])
    parser.add_argument("link", type=Path, metavar="LINK", help="the link to move, such as live")
    options = parser.parse_args(arguments)
    roll_back_link(options.link)
    _print_target(options.link)
    return 0


def _print_target(link: Path) -> None:
    stdout_console.print(
        sanitize_text(f"{link} now points to {read_link_target(link)}"), soft_wrap=True
    )
