"""Console output. Results go to standard output, and notices to the `recframe` logger."""

import logging
import re

from rich.console import Console

from recframe.runtime.environment import redact_secrets

# Markup is off, so that users' text is printed literally.
stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _ConsoleHandler(logging.Handler):
    """Print records on standard error. `RichHandler` would wrap the commands that they quote."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr_console.print(self.format(record), soft_wrap=True)


_logger = logging.getLogger("recframe")
_logger.addHandler(_ConsoleHandler())
_logger.setLevel(_logger.level or logging.INFO)  # a caller may have set it before this import
_logger.propagate = False


def sanitize_text(text: str) -> str:
    """Replace tabs, line breaks and escape codes with spaces."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def log_notice(message: str) -> None:
    """Log `message` at the INFO level, without secrets or control characters."""
    _logger.info("\n".join(map(sanitize_text, redact_secrets(message).split("\n"))))


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 job" or "1,200 jobs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
