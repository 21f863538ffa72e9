"""The trace page in headless Chromium. Any page error, console message, dialog or request fails a test."""

import asyncio
from collections import Counter
from pathlib import Path

import pytest
from playwright.sync_api import expect

import asyncgert as ag
from asyncgert.trace import page as page_writer
from tests.helpers import fail, forever, identity, settle, single
from tests.trace.support import PATIENCE, everything, hang, hostile, race, serving, training
from tests.trace.test_ranks import merged, two_ranks
from tests.trace.user import GUTTER, MARGIN, NEXT_FRAME, READ_TIP, WATCH_CANVASES, User, places_of

SAMPLE = Path(__file__).with_name("format-1.json")
FAMILY = "\U0001f469\u200d\U0001f469\u200d\U0001f467"
LONG = "a_very_long_name_" * 17 + "with_an_end"
expect.set_options(timeout=PATIENCE)


async def rank(user):
    if user == 1717:
        raise KeyError(user)


async def lost_update(device):
    counts = [0]

    async def add(pauses):
        await settle(pauses)
        before = counts[0]
        await asyncio.to_thread(int)
        counts[0] = before + 1

    await asyncio.gather(add(0), add(1))
    assert counts == [2]


@pytest.fixture(scope="module")
def traces():
    async def large():
        trace, g = ag.Trace(), ag.GraphBuilder()
        value = g.call(asyncio.sleep, 0, keys=["db"], name="query")
        for _ in range(98):
            value = g.call(identity, value)
        async with ag.Session(trace=trace, limits={"db": 4}) as session:
            executor = await session.load(g.build())
            await asyncio.gather(*[executor.run(label=f"req-{number}") for number in range(1001)])
        return trace

    async def late():
        async with ag.Device(trace=(trace := ag.Trace(max_spans=1))) as device:
            for duration in *[2.0**52] * 1024, 1024:
                device.default_stream.launch(None, duration=duration, name="late")
        return trace

    async def peers():
        return await training(ag.Trace())

    async def hung():
        return await hang(ag.Trace())

    async def one_failure():
        g, trace = ag.GraphBuilder(), ag.Trace()
        g.call(rank, g.call(identity, g.feed("user"), keys=["db"], name="query"))
        async with ag.Session(trace=trace) as session:
            executor = await session.load(g.build())
            runs = [executor.run({"user": user}, label=f"req-{user}") for user in range(2400)]
            await asyncio.gather(*runs, return_exceptions=True)
        return trace

    async def racy():
        async with ag.Device(check=True, trace=(trace := ag.Trace())) as device:
            await race(device)
        return trace

    async def cancelled():
        async def give_up():
            await settle(300)
            raise TimeoutError("too late")

        g, trace = ag.GraphBuilder(), ag.Trace(messages=True)
        for name in "holder", "waiter":
            g.call(forever, keys=["db"], name=name)
        g.call(give_up, name="give_up")
        async with ag.Session(trace=trace) as session:
            await asyncio.gather(session.run(g.build()), return_exceptions=True)
        return trace

    async def ranks():
        return merged(await two_ranks())

    async def freed_early():
        """As a lowered model does, it frees its buffer as soon as the launch is enqueued."""
        async with ag.Device(trace=(trace := ag.Trace())) as device:
            for size in 1000, 250:
                x = device.alloc(size)
                device.default_stream.launch(None, writes=[x], duration=10, name="step")
                device.free(x)
                await device.synchronize()
        return trace

    async def awkward():
        async with ag.Device(trace=(trace := ag.Trace(messages=True))) as device:
            for name in f"{LONG}_1", f"{LONG}_2", FAMILY * 40:
                device.stream(name).launch(None, duration=5, name=name)
        async with ag.Session(trace=trace) as session:
            for kernel in identity, fail:
                graph = single(kernel, ValueError(LONG), name=LONG, keys=[LONG])
                await asyncio.gather(session.run(graph, label=LONG), return_exceptions=True)
        trace.add_finding([], LONG)
        return trace

    makers = [large, hostile, late, peers, hung, one_failure, racy, cancelled, ranks, freed_early, awkward]
    made = {make.__name__: asyncio.run(make()) for make in (*makers, everything, serving)}
    [finding] = ag.explore(lost_update, schedules=20).findings
    made["replay"] = ag.replay(lost_update, finding.schedule).trace
    return {**made, "format 1": ag.Trace.load(SAMPLE), "empty": ag.Trace()}


@pytest.fixture(scope="module")
def tab(browser):
    """One for all the tests, as a new one is slow to open."""
    page, problems = browser.new_page(), []
    page.set_default_timeout(PATIENCE)
    page.add_init_script(WATCH_CANVASES)
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda problem: problems.append(problem))
    return page, problems


@pytest.fixture
def show(tab, traces, tmp_path):
    page, problems = tab

    def show(name, width=1200, height=800):
        traces[name].save(path := tmp_path / f"{name}.html")
        page.mouse.move(0, 0)
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme="light")
        page.goto(path.as_uri())
        return User(page)

    problems.clear()
    yield show
    page.evaluate(NEXT_FRAME)
    assert not problems


# Real keys would take a round trip each, so this presses them from inside the page.
WALK_ALL_ROWS = f"""rows => {{
    const read = {READ_TIP}, seen = [];
    const press = key => {{
        document.activeElement.dispatchEvent(new KeyboardEvent("keydown", {{key, bubbles: true}}));
        return JSON.stringify(read(document.getElementById("tip")));
    }};
    for (; rows--; press("ArrowDown"))
        for (let tip = press("Home"), last; tip !== last; tip = press("ArrowRight")) seen.push(last = tip);
    return [...new Set(seen)].map(tip => JSON.parse(tip));
}}"""


@pytest.mark.parametrize("name", ["everything", "serving", "peers", "ranks", "hung", "replay"])
def test_the_keyboard_reaches_every_row_and_every_spans_details(show, traces, name):
    user, trace = show(name, height=1200), traces[name]
    rows = sum(len(user.rows(clock)) for clock in {span.clock for span in trace.spans})
    user.press("ArrowRight")  # on a fresh page, with the focus on nothing
    tips = user.page.evaluate(WALK_ALL_ROWS, rows)
    found = Counter((tip["title"], tip["kind"].split(",")[0]) for tip in tips if "kind" in tip)
    assert found == Counter((str(each), getattr(each, "kind", "run")) for each in [*trace.spans, *trace.runs])
    others = {sample.counter for sample in trace._recording().memory}
    others |= devices if len(devices := {span.device for span in trace.spans} - {None}) > 1 else set()
    assert {tip["title"] for tip in tips if "kind" not in tip} == others


@pytest.mark.parametrize(
    ("name", "clock", "names"),
    [
        ("format 1", "wall", ["critical path", "runs", "user", "thread 1", "key waits"]),
        ("serving", "wall", ["event loop", "batch waits", "shared calls", "flow waits"]),
        ("peers", "virtual", ["device", "main", "memory"]),
        ("ranks", "virtual", ["rank 0", "side"]),
    ],
)
def test_every_kind_of_row_takes_a_hover_a_click_a_double_click_and_keys(show, name, clock, names):
    user = show(name, width=700)
    mouse, whole, rows = user.page.mouse, user.window(clock), user.rows(clock)
    for row in [next(row for row in rows if row.text.lstrip("▾ ") == name) for name in names]:
        assert user.hover(clock, 20, row.y)["title"].startswith(row.text.lstrip("▾ "))
        user.press("w")
        assert user.window(clock) != whole
        mouse.dblclick(*(point := user.point(clock, 0.5, row.y)))
        assert (user.window(clock), user.rows(clock)) == (whole, rows)
        mouse.click(*point)
        if row.text.startswith("▾"):
            mouse.click(*point)
        assert user.press("ArrowRight", "Enter", "Enter")["title"]
        user.press("Escape")


def test_the_page_hovers_zooms_and_pans(show):
    user = show("format 1")
    mouse, host_window = user.page.mouse, user.window("wall")
    assert user.window("virtual") == "virtual clock · 50.16 µs"
    assert user.hover("virtual", 0.3)["title"] == "produce"
    assert user.hover("virtual", 0.9)["kind"] == "launch, on the critical path"
    mouse.wheel(0, -1000)
    expect(user.page.locator("[data-clock=virtual] h2 span")).not_to_contain_text("50.16")
    assert (user.hover("virtual", 0.3)["title"], user.window("wall")) == ("consume", host_window)
    for _ in range(3):
        user.hover("virtual", 0.02)
        mouse.down()
        user.hover("virtual", 0.98)
        mouse.up()
    assert user.hover("virtual", 0.3)["title"] == "produce"
    user.page.locator("[data-clock=virtual]").get_by_text("Fit").click()
    assert "50.16" in user.window("virtual") and "Contention by key" in user.read("#tables")


def test_keys_work_on_a_fresh_page_and_the_focus_is_seen(show):
    user = show("format 1")
    whole = user.window("wall")
    user.press("w")
    assert user.window("wall") != whole
    user.press("s")
    assert user.window("wall") == whole
    assert not places_of(user.color("focus"), user.picture("wall"), 36)
    user.page.locator("[data-clock=wall]").get_by_text("Fit").focus()
    assert user.press("Tab")["kind"] == "kernel, on the critical path"
    marks = places_of(user.color("focus"), user.picture("wall"), 36)
    assert marks[0] == 0 and marks[-1] > GUTTER  # beside the row's name, and around the span
    user.press("/", "w")
    assert user.page.get_by_role("searchbox").input_value() == "w" and user.window("wall") == whole
    user.press("Escape", "w")
    assert user.read("#count") == "" and user.window("wall") != whole


def test_the_critical_path_is_marked_in_light_and_dark(show):
    user = show("format 1")
    for scheme, mark, card in ("light", (234, 106, 18), (255,) * 3), ("dark", (255, 148, 66), (23, 27, 35)):
        user.page.emulate_media(color_scheme=scheme)
        picture = user.picture("virtual")
        assert (picture.getpixel((400, 44)), picture.getpixel((5, 5))) == (mark, card)


def test_one_failure_among_2400_requests_is_listed_drawn_and_explained(show):
    user = show("one_failure")
    assert user.read("#trouble summary") == "1 failed run"
    picture, top = user.picture("wall"), int(user.row("wall", "event loop"))
    assert len(red := places_of(user.color("failed"), picture, top)) >= 4
    assert user.hover("wall", red[2], top)["error"] == "KeyError"

    [row] = user.page.locator("#failures tbody tr").all()
    line = f"test_page.py:{rank.__code__.co_firstlineno + 2}"
    assert row.locator("td").all_text_contents() == ["req-1717", "rank", "KeyError", line]
    row.click()
    assert user.tip().items() >= {"title": "rank", "run": "req-1717", "raised at": line}.items()
    assert user.read("#scope").startswith("req-1717: 2 spans in 1 run")
    assert user.table("Time by kernel").locator("td:nth-child(2)").all_text_contents() == ["1", "1"]
    user.press("Escape")
    assert user.table("Time by kernel").locator("td:nth-child(2)").all_text_contents() == ["2,400"] * 2

    lanes = next(each for each in user.texts("wall") if each.text.endswith(" lanes"))
    user.page.mouse.click(*user.point("wall", 20, lanes.y))
    assert lanes.text.replace("▸", "▾") in [each.text for each in user.texts("wall")]


def test_both_operations_of_a_race_are_drawn_and_a_click_goes_to_them(show):
    user = show("racy")
    assert user.read("#trouble summary") == "1 finding"
    for scheme in "light", "dark":
        user.page.emulate_media(color_scheme=scheme)
        user.press("Escape")  # or the tooltip would be in the picture
        picture = user.picture("virtual")
        for stream, name in ("a", "fill"), ("b", "use"):
            y = int(user.row("virtual", stream))
            assert len(red := places_of(user.color("failed"), picture, y)) >= 4
            assert user.hover("virtual", red[2], y)["title"] == name
    whole = user.window("virtual")
    user.page.locator("#findings pre").click()
    assert user.tip()["finding"].startswith("race: nothing orders") and user.window("virtual") != whole
    for name in "fill on a", "use on b":
        user.page.get_by_role("button", name=name).press("Enter")
        assert "{title} on {stream}".format(**user.tip()) == name


def test_an_explored_exception_leads_to_the_step_that_raised_it(show):
    user = show("replay")
    user.page.locator("#findings pre").click()
    assert user.tip().items() >= {"title": "lost_update", "error": "AssertionError"}.items()


def test_a_clean_trace_lists_no_trouble_and_an_older_one_lists_what_it_can(show):
    assert show("peers").page.locator("#trouble").is_hidden()
    assert show("format 1").page.locator("#failures td").all_text_contents() == ["req-43", "fail"]


def test_a_cancelled_wait_looks_cancelled(show):
    user = show("cancelled")
    user.find("waiter waits")
    user.press("Enter", "Escape", *"wwwwwwwwww")  # its share of the run depends on the machine
    [label] = [each for each in user.texts("wall") if each.text == "waiter waits for db · cancelled"]
    picture, x = user.picture("wall"), int(label.x + label.width) + 5
    assert {picture.getpixel((x + step, int(label.y))) for step in range(10)} == {
        (255, 255, 255)
    }  # no hatching
    assert len({picture.getpixel((x + step, int(label.y) - 8)) for step in range(10)}) > 1  # but dashes
    assert user.page.locator("#failures td").last.text_content() == "too late"


def test_the_search_counts_and_steps_through_names_outcomes_and_streams(show, traces):
    user, spans = show("everything"), traces["everything"].spans
    assert user.find("no such thing") == "No match" and user.page.locator("#next").is_disabled()
    assert user.find("FLAKY") == "3 matches"
    steps = [(user.press(key)["title"], user.read("#count")) for key in ["Enter"] * 4 + ["Shift+Enter"]]
    attempts = [("flaky", "1 of 3"), ("flaky (attempt 2)", "2 of 3"), ("flaky (attempt 3)", "3 of 3")]
    assert steps == [*attempts, attempts[0], attempts[2]]
    user.page.get_by_role("button", name="Previous match").click()
    assert user.read("#count") == "2 of 3"
    picture = user.picture("wall")
    assert any(max(places_of(user.color("focus"), picture, y), default=0) > GUTTER for y in range(28, 140, 9))

    failed = sum(each.outcome == "failed" for each in [*spans, *traces["everything"].runs])
    assert user.find("failed") == f"{failed} matches"
    user.find("req-43")
    user.press("Enter")
    assert (user.find("fail"), user.find("flaky")) == ("2 matches", "3 matches elsewhere")
    assert user.press("Enter")["title"] == "flaky" and user.page.locator("#focus").is_hidden()

    user = show("peers")
    on_it = sum(span.track == "branch 1 of main:2" for span in traces["peers"].spans)
    assert user.find("of main:2") == f"{on_it} matches"
    assert user.press("Enter")["stream"] == "branch 1 of main:2"


def test_a_tables_row_goes_to_its_own_span_and_not_to_another_of_that_name(show, traces):
    user, path = show("peers"), traces["peers"].critical_path()
    rows = user.table("Critical path").all()
    assert len(rows) == len(path) > len({span.name for span in path})
    for at, (row, span) in enumerate(zip(rows, path, strict=True)):
        row.press("Enter") if at % 2 else row.click()
        tip = user.tip()
        assert (tip["title"], tip["stream"]) == (span.name, span.track)
        assert tip["time"].endswith(f"from {span.start:g} µs")
    user.table("Devices").filter(has_text="device:2").click()
    assert user.tip()["stream"].endswith(":2")


def test_a_run_whose_tables_were_left_out_says_so(show, monkeypatch):
    monkeypatch.setattr(page_writer, "_MOST_RUN_SUMMARIES", 1)
    user = show("everything")
    for label, words in (
        ("req-43", "req-43: 1 span"),
        ("req-42", "only the failed and the slowest have tables"),
    ):
        user.find(label)
        user.press("Enter")
        assert words in user.read("#scope")


def test_the_memory_row_shows_what_queued_work_runs_in_and_lets_go_of_the_mouse(show):
    user = show("freed_early")
    y, picture = int(user.row("virtual", "memory")), user.picture("virtual")
    high, low = (len(places_of(user.color("queued"), picture, line)) for line in (y, y + 22))
    assert (high, low) == pytest.approx(
        [(picture.width - GUTTER - MARGIN) * share for share in (0.5, 1)], abs=3
    )
    for share, size in (0.2, "4,000"), (0.7, "1,000"):
        tip = user.hover("virtual", share, y)
        assert (tip["in use"], tip["for queued work"].split()[2]) == ("0 bytes", size)
    user.press("w")
    user.page.mouse.click(*user.point("virtual", 0.7, y))
    texts = user.texts("virtual")
    user.hover("virtual", 0.1, y)
    assert user.texts("virtual") == texts


def test_batches_caches_and_flows_are_labelled_and_linked(show):
    user = show("serving")
    assert user.rows("wall")[1].y - user.rows("wall")[0].y > 40  # on the path, a reader is below its producer
    user.find("shared")
    tips = [user.press("Enter") for _ in range(int(user.read("#count").split()[0]))]
    assert {tip.get("cache") for tip in tips} == {None, "miss", "joined", "hit"}
    assert all(("blocked by" in tip) == (tip.get("cache") != "hit") for tip in tips)
    assert {"Batches", "Caches", "Waits in flows"} < set(user.page.locator("#tables h2").all_text_contents())


@pytest.mark.parametrize("width", [360, 1200])
def test_awkward_names_stay_readable_and_inside_the_window(show, width):
    user = show("awkward", width, 700)
    first, second, emoji = (each.text for each in user.rows("virtual")[1:])
    assert first.endswith("_1") and second.endswith("_2") and first.startswith("a_ve")
    assert set(emoji.replace(FAMILY, "+")) == {"+", "…"}
    edge = user.canvas("virtual").bounding_box()["width"]
    assert all(each.x + each.width <= edge for each in user.texts("virtual"))

    user.page.locator("#failures tbody tr").press("Enter")
    assert user.tip()["title"] == LONG
    for selector in "#tip", "#focus", "#next", "#trouble", "#scope":
        box = user.page.locator(selector).bounding_box()
        assert 0 <= box["x"] <= box["x"] + box["width"] <= width, selector
    assert user.page.eval_on_selector("#tip", "tip => tip.scrollHeight <= tip.clientHeight")
    assert user.page.evaluate("document.documentElement.scrollWidth") <= width


def test_one_request_is_found_among_100_000_spans(show, traces):
    user, trace = show("large"), traces["large"]
    assert "100,096 spans in 1,001 runs" in user.read("#headline")
    user.find("req-700")
    user.press("Enter")
    assert "req-700" in user.read("#focus")
    wait = trace.critical_path("req-700")[0]
    tip = user.hover("wall", ((wait.start + wait.end) / 2 - wait.run.start) / wait.run.duration)
    assert (tip["title"], tip["blocked by"]) == (
        "query waits for db",
        f"query of {wait.blocked_by.run.label}",
    )
    user.press("Escape")
    assert user.page.locator("#focus").is_hidden()


def test_names_stay_text(show):
    user = show("hostile")
    user.hover("virtual", 0.5)
    for place in "#tip", "#tables", "#findings":
        assert '</script><img src=x onerror=alert(1)> "q" \\ [red]&amp; $data' in user.read(place)
    assert user.page.locator("img").count() == 0


def test_a_short_span_at_a_huge_time_is_drawn(show):
    assert show("late").picture("virtual").getpixel((400, 44)) == (234, 106, 18)


def test_each_device_is_a_group_of_tracks_that_folds(show):
    user, heading, replays, work = show("peers"), 63, 89, 107  # the first device's rows
    assert user.hover("virtual", 0.03, replays)["title"] == "replay step"
    assert user.hover("virtual", 0.03, work)["inside"] == "replay step"
    assert user.hover("virtual", 0.3, work)["late device"] == "device:1"
    assert user.hover("virtual", 0.3, 170).items() >= {"title": "memory", "in use": "400,000 bytes"}.items()
    user.page.mouse.move(0, 0)
    picture = user.picture("virtual")
    width = picture.width - GUTTER - MARGIN
    second_heading = [picture.getpixel((GUTTER + width * time / 108, 203)) for time in (35, 47, 57)]
    assert second_heading[0] == second_heading[2] != second_heading[1]  # the collective's band crosses it
    user.page.mouse.click(*user.point("virtual", 0.3, heading))
    assert user.hover("virtual", 0.3, replays + 26)["time"].startswith("45 µs")
    user.press("ArrowDown", "ArrowDown", "Space")
    assert user.hover("virtual", 0.3, work)["late device"] == "device:1"


def test_a_hung_collective_is_listed_and_drawn_past_the_end(show):
    user = show("hung")
    assert user.read("#trouble summary") == "2 collectives that lack a rank"
    assert user.hover("virtual", 0.95, 89).items() >= {"title": "all_reduce", "absent": "rank 2"}.items()


def test_an_empty_trace_has_a_page(show):
    user = show("empty")
    assert user.read("#headline") == "0 spans in 0 runs" and user.page.locator("#empty").is_visible()
    assert user.press("w", "ArrowRight", "n", "Escape") is None


def test_it_shows_inline_in_a_notebook(show, traces):
    page = show("empty").page
    page.set_content(f"<h1>A cell</h1>{traces['format 1']._repr_html_()}")
    expect(page.frame_locator("iframe").locator("[data-clock=virtual] h2")).to_contain_text("50.16 µs")
