import json
from dataclasses import dataclass
from pathlib import Path

from recframe.plugin import Catalogue, DataConfig, Log, Reader, number, register, setting


@dataclass
class PlaylistsConfig(DataConfig):
    path: str = setting("playlists.json", 'A file such as {"user": ["item", ...]}.')


@register
class Playlists(Reader[PlaylistsConfig]):
    def read(self):
        lists = json.loads(Path(self.config.path).read_bytes())
        users, user_ids = number([user for user, items in lists.items() for _ in items])
        items, item_ids = number([item for items in lists.values() for item in items])
        return Log("playlists", users, items, user_ids, Catalogue(item_ids), ordered=True)
