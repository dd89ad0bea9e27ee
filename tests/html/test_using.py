"""What a reader does with a page, in real Chromium: sorting, a phone, printing and themes."""

import dataclasses

import pytest
from exports.browser import opened
from exports.sample_runs import command, one_slow_batch, with_everything
from support.recordings import save

import unstall
from unstall.report import cells
from unstall.report.document import Document, Headline, Section, Table, group_label
from unstall.report.renderers.page import to_page

DRAWN = "html[data-drawn]"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
X_RANGE = "chart => chart._fullLayout.xaxis.range"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    name = "a/long/way/down/in/the/project/Rows"
    unstall.load(save(folder / "run", with_everything(name))).report().save_html(folder / "page.html")
    return folder / "page.html"


@pytest.fixture
def comparison(tmp_path, monkeypatch, capsys):
    before = save(tmp_path / "before", one_slow_batch(epochs=6).build())
    after = save(tmp_path / "after", dataclasses.replace(one_slow_batch(epochs=6), persistent=True).build())
    assert command(monkeypatch, capsys, "compare", before, after, "--html", tmp_path / "page.html")[0] == 0
    return tmp_path / "page.html"


def is_within(inner, outer):
    return all(
        outer[start] - 1 <= inner[start] and inner[start] + inner[size] <= outer[start] + outer[size] + 1
        for start, size in (("x", "width"), ("y", "height"))
    )


def screen_of(page):
    return {"x": 0, "y": 0, **page.viewport_size}


def test_a_table_sorts_by_value_across_units_and_by_keyboard(browser, tmp_path):
    rows = [(group_label("a", place), cells.duration(each)) for place, each in enumerate([0.9, None, 2, 0.00095])]
    document = Document(Headline("Times"), details=[Section("", [Table(["group", "time"], rows)])])
    (tmp_path / "page.html").write_text(to_page(document), encoding="utf-8")
    with opened(browser, tmp_path / "page.html") as page:

        def column(number):
            return page.locator(f"td:nth-child({number})").all_inner_texts()

        page.get_by_role("button", name="time").click()
        assert (column(1), column(2)) == (["a"] * 4, ["2.00 s", "900 ms", "950 µs", "unknown"])
        page.keyboard.press("Enter")
        assert column(2) == ["950 µs", "900 ms", "2.00 s", "unknown"]
        assert page.locator("th[aria-sort=ascending]").count() == 1
        page.keyboard.press("Space")
        assert (column(1), column(2)) == (["a", "", "", ""], ["900 ms", "unknown", "2.00 s", "950 µs"])


def test_the_layers_link_leads_to_their_tables_and_a_zoom_and_a_theme_are_kept(browser, report):
    with opened(browser, report) as page:
        page.wait_for_selector(DRAWN)
        page.click("nav >> text=Layers")
        assert is_within(page.locator("#layers-tables th").first.bounding_box(), screen_of(page))
        area = page.locator("#utilisation-0 .nsewdrag").first
        area.scroll_into_view_if_needed()
        box, whole = area.bounding_box(), page.eval_on_selector("#utilisation .chart", X_RANGE)
        page.mouse.move(box["x"] + 200, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + 400, box["y"] + 50, steps=3)
        page.mouse.up()
        page.wait_for_function(f"() => ({X_RANGE})(document.querySelector('#utilisation .chart'))[0] > {whole[0]}")
        zoomed = page.eval_on_selector("#utilisation .chart", X_RANGE)
        page.click("#theme")
        page.wait_for_selector("html[data-theme=dark][data-drawn]")
        assert page.eval_on_selector("#utilisation .chart", X_RANGE) == zoomed
        page.reload()
        assert page.get_attribute("html", "data-theme") == "dark"


def test_printing_scales_charts_to_the_paper(browser, report):
    with opened(browser, report) as page:
        page.wait_for_selector(DRAWN)
        page.emulate_media(media="print")
        # Paper is narrower than the screen. It is measured at once, since printing waits for no chart to be redrawn.
        overhangs = page.evaluate("""() => {
            document.querySelector("main").style.width = "700px";
            const right = (element) => element.getBoundingClientRect().right;
            const plots = [...document.querySelectorAll(".nsewdrag")];
            return plots.map((plot) => right(plot) - right(plot.closest("figure")));
        }""")
        assert len(overhangs) > 5 and max(overhangs) <= 0


def test_on_a_phone_nothing_is_cut_or_covered_and_a_drag_scrolls(browser, report):
    with opened(browser, report, **PHONE) as page:
        page.wait_for_selector(DRAWN)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert is_within(page.locator("nav a").first.bounding_box(), screen_of(page))
        assert page.locator(".blamed .file").first.evaluate("name => name.getClientRects().length") == 1
        toolbar, legend = (page.locator(f"#utilisation .{name}").bounding_box() for name in ("modebar", "legend"))
        assert toolbar["y"] + toolbar["height"] <= legend["y"]
        area = page.locator("#utilisation-0 .nsewdrag").first
        area.scroll_into_view_if_needed()
        box, before = area.bounding_box(), page.eval_on_selector("#utilisation .chart", X_RANGE)
        top, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
        for kind, up in (("touchStart", 0), *(("touchMove", each) for each in range(20, 140, 20))):
            point = {"x": box["x"] + 50 + up / 4, "y": box["y"] + box["height"] - 10 - up}
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function(f"() => scrollY > {top}")
        assert page.eval_on_selector("#utilisation .chart", X_RANGE) == before


@pytest.mark.parametrize("device", [PHONE, {"viewport": {"width": 1280, "height": 720}}], ids=["phone", "laptop"])
def test_a_comparison_shows_what_changed_on_the_first_screen(browser, comparison, device):
    with opened(browser, comparison, **device) as page:
        page.wait_for_selector(DRAWN)
        changed = page.locator("#differences p", has_text="persistent_workers")
        assert changed.inner_text().endswith("False -> True")
        assert is_within(changed.bounding_box(), screen_of(page))
        entries, chart = page.locator("#time .legendtext").all(), page.locator("#time .chart").bounding_box()
        assert "epoch boundary" in [each.text_content() for each in entries]
        assert all(is_within(each.bounding_box(), chart) for each in entries)
        assert page.locator("#time .legend .scrollbar").get_attribute("height") in (None, "0")
