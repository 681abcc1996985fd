import importlib
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from recframe.cli import main
from recframe.runtime.terminal import stdout_console
from recframe.testing import generate_cluster_histories

pytest_plugins = ["tests.reading", "tests.services"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

REAL_DATA = os.environ.get("RECFRAME_TEST_DATA")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not REAL_DATA:
        pytest.skip("set RECFRAME_TEST_DATA to the directory of public data sets")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """No test reads or fills the user's cache, and none sees the user's plugins."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECFRAME_DATA", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RECFRAME_CACHE", str(tmp_path_factory.mktemp("prepared")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("RECFRAME_TRUST_RUNS", raising=False)
        patch.delenv("RECFRAME_CACHE_GB", raising=False)
        patch.delenv("RECFRAME_PLUGINS", raising=False)
        yield


@pytest.fixture
def real_data(monkeypatch):
    """The directory of public data sets, where named sets are then looked up."""
    directory = Path(REAL_DATA).absolute()
    monkeypatch.setenv("RECFRAME_DATA", str(directory))
    monkeypatch.setattr(
        "pooch.retrieve", lambda *_, **__: pytest.fail(f"{directory} lacks a file.")
    )
    return directory


ROOT = Path(__file__).parent.parent


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def planted_file(tmp_path):
    """Overrides that select a small file of planted clusters."""
    lines = (f"{user} {' '.join(items)}\n" for user, items in generate_cluster_histories().items())
    (tmp_path / "planted.txt").write_text("".join(lines))
    return ["data=sequences", f"data.path={tmp_path / 'planted.txt'}"]


@pytest.fixture
def cli(here, capsys, monkeypatch):
    """Runs a command line in this process, in an empty directory."""
    monkeypatch.setattr(stdout_console, "width", 200)

    def run(*arguments, status=0):
        capsys.readouterr()
        actual_status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert actual_status == status, printed.err
        return printed

    return run


@pytest.fixture
def plugin_folder(tmp_path, monkeypatch):
    """Saves a file as a user's plugin."""
    directory = tmp_path / "my_plugins"
    directory.mkdir()
    monkeypatch.setenv("RECFRAME_PLUGINS", str(directory))

    def save(name, source):
        (directory / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    yield save
    for file in directory.glob("*.py"):
        sys.modules.pop(f"recframe.user_plugins.{file.stem}", None)


@pytest.fixture
def guide_plugins(plugin_folder):
    """The plugins that the guide builds, as a user's files."""
    guide = (ROOT / "docs/plugins.md").read_text()
    sources = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", guide, re.DOTALL))
    for name, source in sources.items():
        if not name.startswith("test_"):
            plugin_folder(name, source)
    return sources


@pytest.fixture
def board():
    """Reads a run's TensorBoard files."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return lambda directory: EventAccumulator(
        str(Path(directory, "tensorboard")), {"tensors": 0}
    ).Reload()
