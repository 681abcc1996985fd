import pytest

from recframe.core import registry
from recframe.data.dataset import prepare_dataset
from recframe.errors import UserError
from recframe.ingest.items import load_item_file
from recframe.ingest.users import load_user_columns


class ReaderHarness:
    """Saves text or bytes as a file, and reads it with a reader plugin."""

    def __init__(self, directory):
        self.directory = directory

    def save(self, content, name="data.csv"):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def log(self, content=None, reader="events", **values):
        if content is not None:
            values["path"] = self.save(content)
        return registry.resolve("reader", reader, values, "data.").create().read()

    def events(self, content=None, reader="events", **values):
        return self.pairs(self.log(content, reader, **values))

    def histories(self, content=None, reader="events", **values):
        dataset = self.dataset(content, reader, **values)
        return {
            user: [dataset.catalogue.ids[item] for item in dataset.histories[row]]
            for row, user in enumerate(dataset.user_ids)
        }

    def dataset(self, content=None, reader="events", **values):
        config = registry.resolve("reader", reader, values, "data.").config
        log = load_item_file(self.log(content, reader, **values), config)
        return prepare_dataset(load_user_columns(log, config), config)

    def get_error_message(self, content=None, reader="events", **values):
        with pytest.raises(UserError) as caught:
            self.dataset(content, reader, **values)
        return str(caught.value)

    @staticmethod
    def pairs(log):
        ids = log.catalogue.ids
        return [(log.user_ids[u], ids[i]) for u, i in zip(log.users, log.items, strict=True)]


@pytest.fixture
def read(tmp_path):
    return ReaderHarness(tmp_path)
