import json
import os
import re
import shutil
import subprocess
import sys

import pandas as pd

import recframe

# A server runs in the background, on a free port, until the next one starts or the script ends.
PRELUDE = r"""
python() { "$PYTHON" "$@"; }
stop_server() {
    if [ -n "$server_id" ]; then kill "$server_id"; wait "$server_id" || true; fi
    server_id=
}
trap stop_server EXIT
recframe() {
    if [ "$1" = experiment ]; then stop_server; fi
    if [ "$1" != serve ]; then python -m recframe "$@"; return; fi
    stop_server
    : > server.log
    "$PYTHON" -m recframe "$@" --port=0 >> server.log 2>&1 &
    server_id=$!
    until address=$(grep -o '127.0.0.1:[0-9]*' server.log); do kill -0 "$server_id"; sleep 0.1; done
}
curl() {
    command curl --silent --noproxy '*' "${@/localhost:8000/$address}" >> responses
    echo >> responses
}
"""


def test_the_tutorials_commands_give_its_files(here, root):
    shutil.copy(root / "docs/sample_orders.py", here)
    commands = re.findall(r"```sh\n(.*?)```", (root / "docs/tutorial.md").read_text(), re.DOTALL)
    environment = os.environ | {"PYTHONPATH": str(root), "PYTHON": sys.executable}
    script = "".join(commands).replace("REGENCY CAKESTAND 3 TIER", "Tent (Black)")
    script = script.replace("12347", "C0001").replace("22423", "P289")
    process = subprocess.run(
        ["bash", "-e", "-c", PRELUDE + script], env=environment, stdout=subprocess.PIPE, text=True
    )
    assert process.returncode == 0, process.stdout

    orders, together, weekly = map(pd.read_csv, ["orders.csv", "bought_together.csv", "weekly.csv"])
    assert "POST" in set(orders.StockCode) - {*together.item, *together.other, *weekly.item}
    tent = orders.StockCode[orders.Description == "Tent (Black)"].iloc[0]
    assert together.name[together.item == tent].str.contains("Sleeping").any()
    assert weekly.groupby("user").size().to_dict() == dict.fromkeys(orders.CustomerID, 10)
    net_orders = orders.groupby(["CustomerID", "StockCode"], as_index=False).Quantity.sum()
    repeats = weekly.merge(
        net_orders[net_orders.Quantity > 0],  # a returned product is no repeat
        left_on=["user", "item"],
        right_on=["CustomerID", "StockCode"],
    )
    assert repeats.groupby("user").size().le(3).all()
    *_, updated = sorted(here.glob("outputs/*_item2vec"))
    assert (here / "live").resolve() == updated.resolve()
    assert recframe.load("live").metrics["data"]["users"] == orders.CustomerID.nunique() + 1

    responses = map(json.loads, (here / "responses").read_text().splitlines())
    _, cart_list, _, new_list, *_ = responses
    assert tent == "P289"
    assert tent not in [entry["item"] for entry in cart_list["items"]]
    assert any("Sleeping" in entry["name"] for entry in new_list["items"])
    report = recframe.experiment("sqlite:///events.db")
    assert report.status == "too_little_data"
    assert sum(variant.conversions.users for variant in report.variants) == 1


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    """As GitHub makes them from the headings."""
    titles = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in titles}


def test_links_have_targets(root):
    broken = []
    for page in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        text = re.sub(r"`.*?`", "", read_prose(page), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!http)([^)]+)\)", text):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name} links to {link}")
    assert not broken
