"""The item columns and their values, as the page reads them."""


def test_items_come_with_the_requested_columns(server, run):
    status, content = server.request("/items?ids=i4&columns=category&columns=events")
    saved = run.recommender.saved
    event_count = saved.counts[saved.catalogue.indices["i4"]]
    assert (status, content["items"][0]["values"]) == (
        200,
        {"category": ["c1"], "events": event_count},
    )
    assert server.request("/items?ids=i4&columns=stock")[0] == 422


def test_the_values_of_a_column(server, run, orders):
    counts = orders.groupby("category").item.nunique()
    content = server.request("/values?column=Category")[1]
    assert {entry["value"]: entry["items"] for entry in content["values"]} == counts.to_dict()
    content = server.request("/values?column=category&q=C2")[1]
    assert (content["values"], content["distinct"]) == ([{"value": "c2", "items": counts["c2"]}], 3)
    event_counts = run.recommender.saved.counts
    content = server.request("/values?column=events")[1]
    assert content["range"] == [event_counts.min(), event_counts.max()]
