"""The report's page in Chromium. Set STEADYGPT_SCREENSHOTS to a folder to look at it."""

import json
import os
import shutil

import pytest

from tests.extending.test_research import mine  # noqa: F401
from tests.helpers import peer, unavailable, without_plots

pytestmark = pytest.mark.slow
NAME = "<b>{}</b><img src=x onerror=alert(1)> & %{{x}}"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        unavailable("Chromium is not on the PATH")
    with peer("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


def write_runs(project, count):
    """Beyond three, they are copies under other names."""
    for number in range(min(count, 3)):
        flags = "--model=mine.Smoothed", f"--model.peak_lr={0.02 / (number + 1):.2g}"
        project.fit(*flags, "--name", NAME.format(number)).ok()
    for number in range(3, count):
        shutil.copytree(project.run(number % 3), project.run(number))
        record = project.record(number) | {"name": NAME.format(number)}
        record["config"]["model"] |= {"weight_decay": number / 100, "dropout": number % 5 / 10}
        (project.run(number) / "run.json").write_text(json.dumps(record))


@pytest.mark.needs_addon("verdict")
@pytest.mark.usefixtures("time_for_the_verdict")
@pytest.mark.parametrize("count", [1, 15, 50])
def test_it_is_readable_and_answers_the_mouse(project, mine, browser, count):  # noqa: F811
    write_runs(project, count)
    with without_plots():
        project.steady("report", ".", "--output=out").ok()
    for width in (400, 1300):
        page, troubles = (
            browser.new_page(viewport={"width": width, "height": 900}, offline=True),
            [],
        )
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda trouble, seen=troubles: seen.append(trouble))
        page.goto((project.folder / "out/report.html").as_uri())
        if folder := os.environ.get("STEADYGPT_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{count}_runs_{width}.png", full_page=True)
        headings = page.locator("h2").all_text_contents()
        assert headings[:3] == ["Verdict", "Samples", "Learning"] and "logged" in headings[3]
        assert NAME.format(0) in page.inner_text("body") and not page.locator("b, img").count()
        assert "accuracy" in page.locator(".ytitle").all_text_contents()
        overflows = "all => all.some(each => each.scrollWidth > each.clientWidth)"
        assert not page.locator("html, .scrolls").evaluate_all(overflows)
        is_cut = "all => all.some(each => each.scrollHeight > each.clientHeight)"
        assert not page.locator(".scrolls").evaluate_all(is_cut)
        areas = page.locator(".nsewdrag")
        assert all(
            box["width"] > 280 < 2 * box["height"]
            for box in (a.bounding_box() for a in areas.all())
        )
        use_the_mouse(page, count)
        assert not troubles
        page.close()


def use_the_mouse(page, count):
    chart = page.locator(".chart").first
    chart.scroll_into_view_if_needed()
    point = chart.locator(".scatterlayer .point").nth(2).bounding_box()
    x, y = point["x"] + point["width"] / 2, point["y"] + point["height"] / 2
    page.mouse.move(x, y)
    assert ("</b><img" if count > 1 else "") in chart.locator(".hovertext").text_content() != ""

    def steps_shown():
        return chart.evaluate("chart => chart.layout.xaxis.range[1] - chart.layout.xaxis.range[0]")

    before, lines = steps_shown(), chart.locator(".scatterlayer .trace").count()
    page.mouse.down()
    page.mouse.move(x + 60, y + 30, steps=4)
    page.mouse.up()
    assert steps_shown() < before / 2
    (page.locator(".runs input") if count > 1 else chart.locator(".legendtoggle")).first.click()
    chart.locator(".scatterlayer .trace").nth(lines - 1).wait_for(state="detached")
