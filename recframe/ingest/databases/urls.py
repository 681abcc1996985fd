"""Parsing a database's URL, so that no message needs to show its password."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from recframe.errors import UserError

# As in SQLAlchemy's URLs, the scheme may end in the name of a driver, which is ignored.
_SCHEME = re.compile(r"(postgres(?:ql)?|mysql|mariadb|sqlite)(?:\+\w+)?:(?=/)", re.IGNORECASE)
_DIALECTS = {"postgres": "postgresql", "mariadb": "mysql"}
# A password may contain any character, since it may come from a variable without being escaped.
_SERVER = re.compile(
    r"//(?:(?P<user>[^:/?\[]*)(?::(?!\d+(?:/[^@]*)?\?)(?P<password>.*))?@)?"
    r"(?P<address>[^/?@]*)(?:/(?P<name>[^?]*))?(?:\?(?P<query>.*))?"
)


def is_database_url(location: object) -> bool:
    return isinstance(location, str) and bool(_SCHEME.match(location))


@dataclass(frozen=True)
class DatabaseUrl:
    dialect: str  # postgresql, mysql or sqlite
    name: str  # of the database; for SQLite, its path
    user: str = ""
    address: str = ""  # host:port
    password: str = field(default="", repr=False)
    options: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, url: str, key: str) -> Self:
        """Parse the value of the setting `key`. Raise UserError if it is malformed."""
        if scheme := _SCHEME.match(url):
            dialect = _DIALECTS.get(scheme[1].lower(), scheme[1].lower())
            rest = url[scheme.end() :]
            if dialect == "sqlite" and rest.startswith("///") and rest[3:]:
                return cls(dialect, str(Path(rest[3:]).expanduser()))
            if dialect != "sqlite" and (match := _SERVER.fullmatch(rest)):
                pairs = (pair.partition("=") for pair in (match["query"] or "").split("&") if pair)
                options = {unquote(name): unquote(value) for name, _, value in pairs}
                name, user, password = (
                    unquote(match[p] or "") for p in ("name", "user", "password")
                )
                password = options.pop("password", password)
                return cls(dialect, name, user, match["address"], password, options)
        raise UserError(
            f"{key} must be a URL such as postgresql://USER@HOST:PORT/DATABASE, "
            "mysql://USER@HOST:PORT/DATABASE, sqlite:///RELATIVE/PATH or sqlite:////ABSOLUTE/PATH."
        )

    def __str__(self) -> str:
        """Return the URL without its password and options."""
        return f"{self.dialect}://{self.user}{'@' if self.user else ''}{self.address}/{self.name}"
