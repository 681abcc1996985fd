import subprocess
import sys
import tomllib

import recframe


def test_version(cli, root):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert cli("--version").out == f"recframe {project['version']}\n"
    assert "--version" in cli("--help").out


def test_the_public_names_are_imported_lazily(root):
    program = "import sys, recframe.cli; assert not {'torch', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], cwd=root, check=True)
    assert all(callable(getattr(recframe, name)) for name in recframe.__all__)


def test_missing_libraries_are_installed_as_the_manual_says(cli, root, monkeypatch):
    monkeypatch.setitem(sys.modules, "recframe.server", None)
    monkeypatch.delattr(recframe, "server", raising=False)
    command = cli("serve", "run", status=2).err.partition("checkout, run: ")[2]
    assert command == "pip install '.[serve]'\n"
    assert command in (root / "docs/serving.md").read_text()
