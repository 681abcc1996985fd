"""The page, in headless Chromium."""

import shutil
import signal
import time

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from sqlalchemy import func, update

import recframe
from recframe.abtesting.exposures import ExposureLog
from recframe.data.histories import DAY
from recframe.store.database import open_database
from recframe.store.schema import experiments

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


def is_local(url):
    return url.startswith("http://127.0.0.1:")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


@pytest.fixture
def page(browser):
    page, violations = browser.new_page(), []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("request", lambda request: is_local(request.url) or violations.append(request))
    page.on("console", lambda log: "Content Security" in log.text and violations.append(log.text))
    yield page
    page.close()
    assert not violations


def expect_list(page, suggestions, selector="#list"):
    expect(page.locator(f"{selector} .name")).to_have_text([entry.name for entry in suggestions])


def submit_field(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def add_rule(page, rule, **values):
    page.locator("#rule-type").select_option(rule)
    for name, value in values.items():
        field = page.locator(f"#rule-{name}")
        field.select_option(value) if name in ("column", "operator") else field.fill(value)
    page.get_by_role("button", name="Add rule").click()
    expect(page.locator("#rule")).to_have_attribute("aria-busy", "false")


def get_user_list(run, user="u2", **options):
    return dict(run.user_lists([user], **options))[user]


def test_a_history_by_keyboard(page, server, run):
    page.goto(server.url)
    expect_list(page, run.recommend([]))
    page.keyboard.insert_text("lamp 2")  # One input event, so that the results change once.
    matches = server.request("/items?q=lamp+2")[1]["items"]
    names, item = [match["name"] for match in matches], matches[1]["item"]
    expect(page.locator("#found .name")).to_have_text(names)
    first_name, second_name, *_ = names
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect_list(page, run.recommend([item]))
    expect(page.locator("#list")).to_contain_text(f"Because of {second_name}")
    page.keyboard.press("Tab")  # The search results are one tab stop.
    expect(page.get_by_label(f"Remove: {second_name}")).to_be_focused()
    page.locator("#found").get_by_label(f"More like this: {first_name}", exact=True).press("Enter")
    expect_list(page, run.similar(first_name))
    expect(page.locator("#title")).to_be_focused()
    page.locator("#found").get_by_label(f"Bought together: {first_name}", exact=True).press("Enter")
    expect_list(page, run.similar(first_name, together=True))
    page.get_by_text("Back to recommendations").press("Enter")
    page.get_by_label(f"Remove: {second_name}").press("Enter")
    expect_list(page, run.recommend([]))


def test_a_double_click_adds_once(page, server, run):
    page.goto(server.url)
    first, *_ = suggestions = run.recommend([])
    expect_list(page, suggestions)
    page.locator("#list").get_by_text("Add").first.dblclick()
    expect_list(page, run.recommend([first.item]))
    assert page.url.endswith(f"#history={first.item}")


def test_every_rule_gives_the_list_that_python_gives(page, server, run):
    page.goto(server.url)
    submit_field(page, "Start from a user", "u2")
    expect_list(page, get_user_list(run))
    rules = {"filters": ["category != c0"]}
    add_rule(page, "filter", column="category", operator="!=", value="c0")
    expect_list(page, get_user_list(run, **rules))
    rules["boost"] = {"events": -0.5}
    add_rule(page, "boost", column="events", boost="-0.5")
    expect_list(page, get_user_list(run, **rules))
    rules["max_per"] = {"category": 3}
    add_rule(page, "max_per", column="category", max_per="3")
    expect_list(page, get_user_list(run, **rules))
    rules["pin"] = {"i4": 2}
    add_rule(page, "pin", item="i4", pin="2")
    expect_list(page, suggestions := get_user_list(run, **rules))
    rules["cart"] = [suggestions[0].item]
    page.locator("#list").get_by_text("Cart").first.click()
    expect_list(page, get_user_list(run, **rules))
    rules |= {"diversity": 0.6, "max_repeats": 0}
    page.get_by_role("slider").fill("0.6")
    submit_field(page, "Most repeats", "0")
    expect_list(page, get_user_list(run, **rules))
    del rules["pin"]
    page.get_by_label("Remove the rule: Pin Green lamp 4 at 2").click()
    expect_list(page, get_user_list(run, **rules))


def test_reloading_sharing_and_going_back_keep_the_state(page, server, run):
    page.goto(server.url)
    submit_field(page, "Start from a user", "u2")
    expect_list(page, get_user_list(run))
    submit_field(page, "List length", "4")
    add_rule(page, "filter", column="category", operator="in", value="c1,c2")
    expect_list(page, expected := get_user_list(run, k=4, filters=["category in c1,c2"]))
    page.reload()
    expect_list(page, expected)
    expect(page.get_by_label("Start from a user")).to_have_value("u2")
    page.go_back()
    expect_list(page, get_user_list(run, k=4))
    page.go_back()
    expect_list(page, get_user_list(run))
    page.goto(f"{server.url}/#like=i4&together=1&k=3")
    expect_list(page, run.similar("i4", 3, together=True))


def test_filtered_columns_and_their_values_are_shown(page, server):
    page.goto(server.url)
    page.locator("#rule-column").select_option("category")
    for value in ("c0", "c1", "c2"):
        expect(page.locator("#values-hint")).to_contain_text(value)
    add_rule(page, "filter", column="events", operator=">", value="3")
    expect(page.locator("#values-hint")).to_contain_text("Values: from ")
    expect(page.locator("#list li", has_text="events: ")).to_have_count(10)
    expect(page.locator("#list li", has_text="category: c")).to_have_count(10)


def test_errors_name_the_fields_of_the_page(page, server, run):
    alert = page.get_by_role("alert")
    page.goto(server.url)
    add_rule(page, "filter", column="events", operator=">", value="")
    expect(alert).to_contain_text("“Value” is empty")
    add_rule(page, "filter", value="many")
    expect(alert).to_contain_text("'events' holds numbers, and 'many' is not one")
    add_rule(page, "pin", item="i999")
    expect(alert).to_have_text("No item has the id “i999”.")
    page.locator("#rule-type").select_option("filter")
    for count in ("0", "2.5", "51", ""):
        submit_field(page, "List length", count)
        expect(alert).to_have_text("“List length” must be a whole number from 1 to 50.")
    submit_field(page, "List length", "3")
    expect_list(page, run.recommend([], 3))
    expect(alert).to_have_count(0)
    page.goto(f"{server.url}/#filter=stock")
    expect(alert).to_contain_text("The filter “stock” compares no column")
    expect_list(page, [])


def test_a_mistyped_user_clears_the_previous_one(page, server, run):
    page.goto(f"{server.url}/#user=u2")
    expect_list(page, get_user_list(run))
    submit_field(page, "Start from a user", "u2x")
    expect(page.get_by_role("alert")).to_have_text("No user has the id “u2x”.")
    expect_list(page, run.recommend([]))
    expect(page.locator("#stored")).to_be_hidden()


def test_the_page_recovers_after_the_server_stops_or_hangs(page, server, run):
    page.goto(server.url)
    expect_list(page, run.recommend([]))
    page.route("**/*", lambda route: route.abort())
    submit_field(page, "List length", "3")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
    expect_list(page, [])
    page.unroute("**/*")
    expect_list(page, run.recommend([], 3))

    server.process.send_signal(signal.SIGSTOP)
    try:
        submit_field(page, "List length", "4")
        expect(page.locator("#lists")).to_have_attribute("aria-busy", "true")
        expect(page.get_by_role("alert")).to_contain_text("did not answer within 10 seconds")
        expect_list(page, [])
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect_list(page, run.recommend([], 4))
    expect(page.get_by_role("alert")).to_have_count(0)


def test_names_stay_text_and_controls_fit_a_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(server.url)
    page.get_by_label("Find an item").fill("<b>tent")
    expect(page.locator("#found .name")).to_have_text([server.markup])
    for action in ("Add", "Pin"):
        page.locator("#found").get_by_text(action, exact=True).click()
    expect(page.locator("#list")).to_contain_text(f"Because of {server.markup}")
    expect(page.locator("#active-rules")).to_contain_text(server.markup)
    page.locator("#found").get_by_text("More like this").click()
    expect(page.locator("#title")).to_have_text(f"More like {server.markup}")
    assert (page.title(), page.locator("img, b").count()) == ("recframe", 0)
    assert page.locator("html").evaluate("html => html.scrollWidth") <= 320
    sizes = page.locator(":is(button, input, select, a):visible").evaluate_all(
        "nodes => nodes.map(node => Math.min(node.offsetWidth, node.offsetHeight))"
    )
    assert min(sizes) >= 44


def test_the_page_prompts_for_the_token_and_the_api_page_needs_none(page, start_server, run):
    with start_server(run.folder, token="sécret") as server:
        page.goto(f"{server.url}/#k=3")
        field = page.get_by_label("This server needs its token")
        for token in ("“sécret”", "sécret"):
            expect(page.locator("main")).to_be_hidden()
            field.fill(token)
            field.press("Enter")
            if token != "sécret":
                expect(page.get_by_role("alert")).to_have_text("That is not the token.")
        expect_list(page, run.recommend([], 3))
        assert "cret" not in page.url

        page.get_by_role("link", name="API").click()  # a link sends no token
        expect(page.get_by_role("heading", name="POST, GET /recommend")).to_be_visible()
        expect(page.get_by_role("row", name="The list length").first).to_contain_text("1,000")


@pytest.fixture(scope="module")
def segment_run(orders, tmp_path_factory):
    """A run that knows each user's country, and in which u2 has 120 purchases more."""
    directory = tmp_path_factory.mktemp("segments")
    extra_orders = orders[orders.user != "u2"][:120].assign(user="u2", event="purchase")
    frame = pd.concat([orders, extra_orders]).drop_duplicates(["user", "item", "time"])
    frame["country"] = [f"Land: {int(user[1:]) % 4}%" for user in frame.user]
    frame.to_csv(directory / "orders.csv", index=False)
    settings = ["split=time", "split.test=0", "link=null", "data.repeats=recommend"]
    settings += ["data.user_features=[country]"]
    return recframe.train(
        directory / "orders.csv", "svd", settings, output=directory / "run", quiet=True
    )


@pytest.fixture(scope="module")
def experiment_server(start_server, segment_run, run, tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('store')}/events.db"
    variants = [f"--variant=old={segment_run.folder}:50", f"--variant=new={run.folder}:50"]
    with start_server(*variants, "--store", url) as server:
        server.store_url = url
        yield server


def test_a_long_history_is_paged(page, experiment_server):
    event_count = experiment_server.request("/history?user=u2")[1]["events"]
    assert 100 < event_count <= 150
    page.goto(f"{experiment_server.url}/#user=u2")
    page.get_by_text(f"User u2 has {event_count} events").click()
    for first, last in ((1, 50), (51, 100), (101, event_count)):
        expect(page.locator("#page-range")).to_contain_text(f"{first} to {last},")
        expect(page.locator("#stored-items li")).to_have_count(last - first + 1)
        page.get_by_text("Older").click(force=True)
    page.get_by_text("Newer").click()
    expect(page.locator("#page-range")).to_contain_text("51 to 100,")


def test_two_variants_side_by_side(page, experiment_server, segment_run, run):
    page.goto(f"{experiment_server.url}/#user=u5")
    page.get_by_role("button", name="Compare").click()
    expect_list(page, old_list := get_user_list(segment_run, "u5"))
    expect_list(page, new_list := get_user_list(run, "u5"), "#other-list")
    shared_count = len({entry.item for entry in old_list} & {entry.item for entry in new_list})
    expect(page.locator("#notices")).to_contain_text(f"{shared_count} of 10 items are in both")
    expect(page.locator("#list li", has_text="Not in new")).to_have_count(10 - shared_count)

    page.get_by_text("Clear").click()
    page.get_by_label("country").select_option("Land: 3%")
    expected = segment_run.recommend([], attributes={"country": "Land: 3%"})
    assert expected != segment_run.recommend([])
    expect_list(page, expected)
    page.reload()
    expect_list(page, expected)


def test_the_experiments_report(page, experiment_server):
    page.goto(f"{experiment_server.url}/#user=u7")  # A preview is not an exposure.
    expect(page.locator("#list li")).to_have_count(10)
    experiment_id = experiment_server.request("/info")[1]["experiment"]
    log, now = ExposureLog(open_database(experiment_server.store_url)), time.time_ns()
    purchases = []
    for variant, buyer_count in (("old", 100), ("new", 300)):
        for number in range(1000):
            log.record(experiment_id, variant, [f"{variant}{number}"], now - (5 + number % 9) * DAY)
        purchases += [
            {
                "user": f"{variant}{number}",
                "item": "i1",
                "time": (now - (1 + number % 4) * DAY) // 10**9,
            }
            for number in range(buyer_count)
        ]
    log.flush()
    with log.database.engine.begin() as connection:  # The experiment began two weeks ago.
        definition = func.json_set(experiments.c.definition, "$.created", now - 14 * DAY)
        connection.execute(update(experiments).values(definition=definition))
    headers = {"Content-Type": "application/json"}
    assert experiment_server.request("/events", {"events": purchases}, headers)[0] == 200

    page.get_by_role("button", name="Experiment").click()
    report = recframe.experiment(experiment_server.store_url)
    assert report.winner == "new"
    expect(page.locator("#verdict")).to_have_text(report.summary)
    rows = page.locator("#variants tr")
    expect(rows.locator("td:nth-child(2)")).to_have_text(["1,000", "1,000"])
    expect(rows.last).to_contain_text("+200%")
    expect(page.get_by_role("img", name="Lift of new over old")).to_be_visible()
