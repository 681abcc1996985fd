"""A package made of the directories in $RECFRAME_PLUGINS.

Worker processes can then import a user's file by name, and it may share its name with a built-in.
"""

import os
from pathlib import Path

from recframe.errors import UserError

ENVIRONMENT_VARIABLE = "RECFRAME_PLUGINS"


def list_directories() -> list[str]:
    entries = filter(None, os.environ.get(ENVIRONMENT_VARIABLE, "").split(os.pathsep))
    paths = {text: Path(text).expanduser().absolute() for text in entries}
    for text, path in paths.items():
        if not path.is_dir():
            raise UserError(f"${ENVIRONMENT_VARIABLE} names {text!r}, which is not a directory.")
    return list(dict.fromkeys(map(str, paths.values())))


__path__ = list_directories()
