"""Lines of `item|item|...`, each an unordered basket."""

from recframe.plugin import LinesConfig, Log, Reader, read_lines, register


@register
class Baskets(Reader[LinesConfig]):
    """Each basket is a user, whose id is its position among the baskets, from 1."""

    has_user_ids = False

    def read(self) -> Log:
        return read_lines(self.config, with_users=False)
