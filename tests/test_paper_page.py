import os
import re
import subprocess
import sys

SMALLER = {
    "data=demo": "data.customers=100",
    "data=beauty,toys": "data.customers=100,150",
    "svd,item2vec,walk": "svd,walk",
    "tune.trials=30": "tune.trials=2",
    "tune.seeds=3": "tune.seeds=2",
}


def test_the_pages_commands_lead_from_its_plugin_to_the_table(here, root):
    page = (root / "docs/paper.md").read_text()
    (here / "my_plugins").mkdir()
    (here / "my_plugins/walk.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    for large, small in SMALLER.items():
        assert large in script
        script = script.replace(large, small)
    prelude = f'recframe() {{ "{sys.executable}" -m recframe "$@"; }}\n'
    environment = os.environ | {"PYTHONPATH": str(root)}
    subprocess.run(["bash", "-e", "-c", prelude + script], env=environment, check=True)

    table = (here / "table.tex").read_text()
    rows = re.findall(r"^ +(\w+) & (.*\\pm.*)", table, re.MULTILINE)
    assert [model for model, _ in rows] == ["poprec", "svd", "walk"]
    assert all(cells.count(r"\pm") == 4 for _, cells in rows)
    assert r"\textbf" in table
    assert r"\textbf" not in rows[0][1]
    assert (here / "outputs/paper/leaderboard.pdf").exists()
    assert len(list(here.glob("outputs/paper/trials/*/trials.csv"))) == 6
