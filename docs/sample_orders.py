"""Write orders.csv: a synthetic export of the demo shop, with returns and postage lines in it.

It ends yesterday, so that a live server's events can follow it.
"""

import csv
from datetime import UTC, datetime, timedelta
from pathlib import Path

from recframe.plugins.readers.demo import generate

log = generate(customers=2000, seed=1)
assert log.times is not None
yesterday = datetime.now(UTC).date() - timedelta(days=1)
days = (log.times // (86_400 * 10**9)).tolist()
last_day = max(days)
invoices: dict[tuple[int, str], list[int]] = {}
for user, item, day in zip(log.users, log.items, days, strict=True):
    date = yesterday - timedelta(days=last_day - day)
    invoices.setdefault((user, date.isoformat()), []).append(item)

with Path("orders.csv").open("w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow(
        ["InvoiceNo", "StockCode", "Description", "Quantity", "InvoiceDate", "CustomerID"]
    )
    for number, ((user, date), items) in enumerate(invoices.items(), 500_000):
        lines = [(number, log.catalogue.ids[item], log.catalogue.name(item), 1) for item in items]
        if number % 3 == 0:
            lines.append((number, "POST", "POSTAGE", 1))
        if number % 40 == 0:
            lines.append((f"C{number}", *lines[0][1:3], -1))
        writer.writerows([*line, date, log.user_ids[user]] for line in lines)
