"""Write orders.csv: a synthetic export of the demo shop, with returns and postage lines in it."""

import csv
from datetime import UTC, datetime
from pathlib import Path

from recframe.plugins.readers.demo import generate

log = generate(customers=2000, seed=1)
assert log.times is not None
invoices: dict[tuple[int, str], list[int]] = {}
for user, item, time in zip(log.users, log.items, log.times, strict=True):
    day = datetime.fromtimestamp(time // 10**9, UTC).strftime("%Y-%m-%d")
    invoices.setdefault((user, day), []).append(item)

with Path("orders.csv").open("w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow(
        ["InvoiceNo", "StockCode", "Description", "Quantity", "InvoiceDate", "CustomerID"]
    )
    for number, ((user, day), items) in enumerate(invoices.items(), 500_000):
        lines = [(number, log.catalogue.ids[item], log.catalogue.name(item), 1) for item in items]
        if number % 3 == 0:
            lines.append((number, "POST", "POSTAGE", 1))
        if number % 40 == 0:
            lines.append((f"C{number}", *lines[0][1:3], -1))
        writer.writerows([*line, day, log.user_ids[user]] for line in lines)
