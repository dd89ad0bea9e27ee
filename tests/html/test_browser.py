"""The pages, in real Chromium."""

import dataclasses

import numpy as np
import pytest
from exports.browser import LAPTOP, opened
from exports.sample_runs import HOSTILE, SLOW_BATCH, SPELLED_OUT, command, long_run, one_slow_batch, with_everything
from support.recordings import save

import unstall
from unstall.analysis.statistics import distribution
from unstall.experiments.bench.advice import advise
from unstall.experiments.bench.results import BenchResult, Data, Mode, Request, Timing
from unstall.experiments.tune.results import Trial, conclude
from unstall.report.documents.bench import bench_document
from unstall.report.documents.tune import tuning_document
from unstall.report.renderers.page import to_page

DRAWN = "html[data-drawn]"


def page_of(folder, *ranks, **options):
    path = folder / "mon résumé.html"
    unstall.load(save(folder / "run", *ranks)).report().save_html(path, **options)
    return path


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    with opened(browser, page_of(tmp_path_factory.mktemp("page"), with_everything(), gpu_hour_cost=2)) as page:
        page.wait_for_selector(DRAWN)
        yield page


def x_range(page, figure):
    return page.eval_on_selector(f"#{figure} .chart", "chart => chart._fullLayout.xaxis.range")


def point(page, figure, x, height):
    """Where on the screen a value of the x axis is, at this share of the first plot's height."""
    area = page.locator(f"#{figure} .nsewdrag").first
    area.scroll_into_view_if_needed()
    box, (low, high) = area.bounding_box(), x_range(page, figure)
    return box["x"] + box["width"] * (x - low) / (high - low), box["y"] + box["height"] * (1 - height)


def hover(page, figure, position):
    page.mouse.move(position[0] - 2, position[1])
    page.mouse.move(*position)
    return page.wait_for_selector(f"#{figure} .hovertext").text_content()


def test_the_first_screen_is_the_verdict(page):
    page.evaluate("scrollTo(0, 0)")
    first = page.locator(".finding").first
    assert page.inner_text("h1") == "Waiting 60% of the time"
    assert all(part in first.inner_text() for part in ("Rows.py:20", "Fix: ", "predicted", " a day"))
    assert all(label in page.inner_text("#summary") for label in ("model", "input", "checkpoint", "$2.00 an hour"))
    for box in (first.bounding_box(), page.locator("#summary .share").last.bounding_box()):
        assert box["y"] + box["height"] < LAPTOP["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= LAPTOP["width"]


def test_every_section_with_data_is_drawn_and_no_other(page):
    sections = page.eval_on_selector_all(".sections > section", "all => all.map(each => each.id)")
    assert set(sections) == {
        "utilisation",
        "stalls",
        "flame",
        "epochs",
        "workers",
        "distributions",
        "layers",
        "machine",
    }
    for figure in page.locator("figure:visible").all():
        assert figure.locator(".trace path").count() > 0, figure.get_attribute("id")
    legend = page.text_content("#utilisation .legend")
    assert all(mark in legend for mark in ("input", "epoch begins", "checkpoint saved", "evaluation"))


def test_hovering_over_a_hole_explains_it(page):
    assert "100% input" in hover(page, "utilisation-0", point(page, "utilisation-0", 0.6, 0.5))


def test_a_spike_leads_to_its_timeline_which_names_the_batch(page):
    page.locator("#stalls .tabs button").last.click()
    tips = page.locator("#utilisation .xy2 .point")
    tips.first.scroll_into_view_if_needed()
    boxes = tips.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
    box = min((box for box in boxes if box["width"] > 5), key=lambda box: (round(box["y"]), box["x"]))
    position = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(*position)
    page.locator("#utilisation .hovertext", has_text="Click for its timeline").wait_for()
    page.mouse.click(*position)
    shown = page.locator("#stalls figure:visible", has_text=f"batch {SLOW_BATCH + 1} in epoch 1 of Rows, from worker 1")
    shown.locator(".annotation-arrow-g").wait_for(state="attached")
    assert shown.locator("g.ytick").all_text_contents() == ["training process", "worker 0", "worker 1"]


@pytest.mark.parametrize("figure", ["utilisation-0", "stalls-0"])
def test_dragging_zooms_and_the_reset_button_goes_back(page, figure):
    page.locator("#stalls .tabs button").first.click()
    low, high = x_range(page, figure)
    wanted = [low + (high - low) * share for share in (0.25, 0.5)]
    page.mouse.move(*point(page, figure, wanted[0], 0.5))
    page.mouse.down()
    page.mouse.move(*point(page, figure, wanted[1], 0.5), steps=3)
    page.mouse.up()
    starts = f"document.querySelector('#{figure} .chart')._fullLayout.xaxis.range[0]"
    page.wait_for_function(f"() => {starts} > {low}")
    assert x_range(page, figure) == pytest.approx(wanted, abs=(high - low) / 100)
    page.click(f"#{figure} [data-title='Reset axes']")
    page.wait_for_function(f"() => {starts} == {low}")


def luminance(colours):
    linear = np.where(colours <= 0.04045, colours / 12.92, ((colours + 0.055) / 1.055) ** 2.4)
    return linear, linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_it_follows_the_theme_and_needs_no_red_against_green(page, scheme):
    def colours(*names):
        values = page.evaluate("names => names.map(n => getComputedStyle(document.body).getPropertyValue(n))", names)
        return np.array([list(bytes.fromhex(value.strip()[1:])) for value in values]) / 255

    page.emulate_media(color_scheme=scheme)
    page.wait_for_selector(f"html[data-theme={scheme}][data-drawn]")
    paper = page.eval_on_selector("#utilisation .chart", "chart => chart.layout.template.layout.paper_bgcolor")
    assert list(bytes.fromhex(paper[1:])) == (colours("--card")[0] * 255).round().tolist()
    card, *texts = luminance(colours("--card", "--ink", "--dim", "--accent", "--alert"))[1] + 0.05
    assert (card < 0.2) == (scheme == "dark")
    assert all(max(card, text) / min(card, text) >= 4.5 for text in texts)
    # What is left without red against green: lightness, and blue against yellow.
    for hatched_alike in (
        ("--model", "--input", "--epoch_boundary", "--other", "--checkpoint", "--sync", "--peers"),
        ("--gc", "--compile", "--transfer", "--gil"),
    ):
        linear, light = luminance(colours(*hatched_alike))
        seen = np.column_stack([116 * np.cbrt(light), 200 * (np.cbrt(light) - np.cbrt(linear @ [0.02, 0.11, 0.87]))])
        distances = np.linalg.norm(seen[:, None] - seen, axis=2)
        assert distances[np.triu_indices(len(seen), 1)].min() > 15


def test_users_text_stays_text(browser, tmp_path):
    with opened(browser, page_of(tmp_path, with_everything(HOSTILE))) as page:
        page.wait_for_selector(DRAWN)
        assert page.locator("img, svg a, main script").count() == 0
        assert page.locator("code.blamed", has_text=SPELLED_OUT).count() > 0
        for place in ("header", "#stalls figcaption", "#details"):
            assert SPELLED_OUT[:40] in page.text_content(place), place
        assert "%{x}&amp;@me" in page.text_content("#flame svg")
        assert SPELLED_OUT[-25:] in page.text_content("#layers .yaxislayer-above")
        bar = page.locator("#layers .point").nth(1)
        bar.scroll_into_view_if_needed()
        box = bar.bounding_box()
        assert SPELLED_OUT in hover(page, "layers-0", (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2))


def test_a_report_displays_itself_in_a_notebook_with_its_ranks(browser, tmp_path):
    ranks = [long_run(30, slow_step=10 * (rank == 2), placement=(rank, 4)) for rank in range(4)]
    notebook = tmp_path / "notebook.html"
    cell = unstall.load(save(tmp_path / "run", *ranks)).report()._repr_html_()
    notebook.write_text(f'<meta charset="utf-8"><h1>Notebook</h1>{cell}', encoding="utf-8")
    with opened(browser, notebook) as page:
        frame = page.frame_locator("iframe")
        frame.locator(DRAWN).wait_for()
        frame.locator("nav a", has_text="Ranks").click()
        assert "Rank 2: 5" in frame.locator("#ranks figcaption").inner_text()
        assert frame.locator("#ranks .hm image").count() == 1
        assert page.locator("h1").all_inner_texts() == ["Notebook"]


def test_a_comparison_has_a_page(browser, tmp_path, monkeypatch, capsys):
    before = save(tmp_path / "before", one_slow_batch(epochs=6).build())
    after = save(tmp_path / "after", dataclasses.replace(one_slow_batch(epochs=6), batch_ms=[4] * 40).build())
    assert command(monkeypatch, capsys, "compare", before, after, "--html", tmp_path / "page.html")[0] == 0
    with opened(browser, tmp_path / "page.html") as page:
        page.wait_for_selector(DRAWN)
        assert page.inner_text("h1").startswith("Faster: 1.")
        assert page.locator("#time g.ytick").all_text_contents() == ["before", "after"]
        assert "gone" in page.inner_text("#findings")


def test_a_tuning_has_a_page(browser, tmp_path):
    trials = [
        Trial({"num_workers": count}, ms * 1.1 if count else None, ms, 100, []) for count, ms in ((0, 40), (4, 10))
    ]
    (tmp_path / "page.html").write_text(to_page(tuning_document(conclude(HOSTILE, 10, trials, []))), encoding="utf-8")
    with opened(browser, tmp_path / "page.html") as page:
        page.wait_for_selector(DRAWN)
        assert page.inner_text("h1") == f"4.00x with a simulated step, for the {SPELLED_OUT} loader with:"
        assert page.inner_text("#summary") == "DataLoader(..., num_workers=4)"
        assert page.locator("#trials g.ytick").all_text_contents() == ["best: workers 4", "now: workers 0"]


def test_a_bench_has_a_page(browser, tmp_path):
    def mode(name, *utilizations):
        ms = distribution(np.ones(1))
        timings = [Timing(step, 10, 80, 1, busy, busy, ms, ms) for step, busy in zip(steps, utilizations, strict=True)]
        return Mode(name, timings=timings, same_data=True)

    steps, data = (5, 20), Data(HOSTILE, True, 10, 80, False, 10, 10**6, True, 1.0)
    modes = [mode("lazy", 0.3, 0.6), mode("prefetch2", 0.95, 1), Mode("ray", "skipped", HOSTILE)]
    result = BenchResult(Request(steps), data, 2, modes, advise(data, modes, steps))
    (tmp_path / "page.html").write_text(to_page(bench_document(result)), encoding="utf-8")
    with opened(browser, tmp_path / "page.html") as page:
        page.wait_for_selector(DRAWN)
        assert page.inner_text("h1") == "Use prefetch2: 3.17x lazy, 95% utilisation with a 5 ms step"
        assert page.locator("#modes-0 g.ytick").all_text_contents() == ["lazy", "prefetch2 (use this)"]
        assert page.locator("#modes .tabs button").all_inner_texts() == ["5 ms step", "20 ms step"]
        assert page.locator("#sweep .trace.scatter").count() == 2
        assert SPELLED_OUT in page.inner_text("#details")
