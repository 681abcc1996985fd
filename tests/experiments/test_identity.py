import shutil
import sys

import pytest

from recframe.core import registry
from recframe.experiments.identity import compute_plugin_digest, iterate_plugins

FILES = {
    "my_plugins/boxed/__init__.py": """
from recframe.plugin import register
from ..parent import Parent

@register
class Boxed(Parent):
    def later(self):
        import numpy, own_library
        from .. import _shared
""",
    "my_plugins/boxed/deep/layers.py": "",
    "my_plugins/parent.py": """
from recframe.core import registry

class Parent(registry.find("model", "poprec")): ...
""",
    "my_plugins/_shared.py": "",
    "library/own_library/__init__.py": "",
    "my_plugins/unrelated.py": "",
}


@pytest.mark.parametrize("changed", FILES)
def test_the_digest_follows_the_code_of_a_blends_member(
    tmp_path, plugin_folder, monkeypatch, request, changed
):
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "library")
    blend = registry.resolve("model", "blend", {"members": {"boxed": {}}}, "")
    plugins = list(iterate_plugins(blend))
    request.addfinalizer(lambda: sys.modules.pop(plugins[1].__module__))
    before = compute_plugin_digest(plugins)
    shutil.rmtree(tmp_path / "my_plugins/boxed/__pycache__", ignore_errors=True)
    assert compute_plugin_digest(plugins) == before
    (tmp_path / changed).write_text(FILES[changed] + "POWER = 2\n")
    assert (compute_plugin_digest(plugins) == before) == ("unrelated" in changed)
