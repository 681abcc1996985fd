"""Lines of `user item item ...`, oldest item first."""

from recframe.plugin import LinesConfig, Log, Reader, read_lines, register


@register
class Sequences(Reader[LinesConfig]):
    """A user on several lines has one history: those lines, joined in file order."""

    def read(self) -> Log:
        return read_lines(self.config, with_users=True)
