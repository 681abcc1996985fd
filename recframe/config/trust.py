"""Which URLs of a saved run may be opened. Opening one sends a credential to its host.

A run may come from someone else. So such a URL is trusted only if this user has given it in a
config of their own, which leaves a file named by the URL's digest in their state directory.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from recframe.errors import UserError
from recframe.ingest.config import is_url
from recframe.ingest.databases.urls import is_database_url
from recframe.runtime.environment import EXPRESSION, conceal_values, reveal_values
from recframe.settings import flatten_settings

TRUST_VARIABLE = "RECFRAME_TRUST_RUNS"

_LOCATION_KEY = re.compile(r"(data|split)\.(.*[._])?(path|file|url)")


def record_trusted_urls(values: Mapping[str, Any]) -> None:
    """Trust the URLs in the settings `values` from now on."""
    for _, url in _iterate_sensitive_urls(values):
        with suppress(OSError):  # With a read-only home directory, nothing becomes trusted.
            (marker := _get_marker_path(url)).parent.mkdir(0o700, parents=True, exist_ok=True)
            marker.touch()


def check_recorded_urls(values: Mapping[str, Any], overridden_keys: Collection[str]) -> None:
    """Raise UserError if a run's settings `values` have an untrusted URL, not overridden."""
    if os.environ.get(TRUST_VARIABLE) == "1":
        return
    for key, url in _iterate_sensitive_urls(values):
        if key not in overridden_keys and not _get_marker_path(url).exists():
            raise UserError(
                f"The run reads {key}={url}, which you have not used on this machine. Opening it "
                "would send your credentials to that host.\nIf you trust the run, give the URL "
                f"yourself, or set {TRUST_VARIABLE}=1."
            )


def _iterate_sensitive_urls(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the key and saved text of each URL that names a database server or has a variable."""
    for key, text in flatten_settings(conceal_values(values)).items():
        # A URL that is one variable comes from this user's environment, and not from the run.
        if not (_LOCATION_KEY.fullmatch(key) and isinstance(text, str)) or EXPRESSION.fullmatch(
            text
        ):
            continue
        url = reveal_values(text)
        is_remote = is_url(url) and not url.startswith("sqlite:")
        if is_remote and (is_database_url(url) or EXPRESSION.search(text)):
            yield key, text


def _get_marker_path(url: str) -> Path:
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state_directory / "recframe/trusted" / hashlib.sha256(os.fsencode(url)).hexdigest()
