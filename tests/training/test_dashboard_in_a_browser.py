"""TensorBoard in Chromium. Set STEADYGPT_SCREENSHOTS to a folder to look at it."""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.helpers import during_step, peer, posix_only, unavailable

pytestmark = [pytest.mark.slow, posix_only]
PATIENCE_MS = 60_000


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        unavailable("Chromium is not on the PATH")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"
    with peer("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-background-networking", only_loopback]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        page = browser.new_page(viewport={"width": 1440, "height": 800})
        page.set_default_timeout(PATIENCE_MS)
        yield page


def train(project, count):
    """Train so many runs, of which the last crashes and resumes. Return its closing lines."""
    for number in range(1, count):
        project.fit(f"--model.peak_lr={0.002 * number}").ok()
    with during_step(14, lambda module: 1 / 0), pytest.raises(ZeroDivisionError):
        project.fit()
    return project.steady("fit", "--ckpt_path", project.run(count - 1)).ok().out


@contextmanager
def tensorboard_as_told(closing_lines):
    """Run the command that they give, on a free port, and yield the address that they give."""
    command, address = re.search(r"Curves +(.+)\n +then open (\S+)", closing_lines).groups()
    arguments = [*shlex.split(command), "--port=0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = next(line for line in server.stderr if "http://localhost:" in line)
            port = re.search(r"localhost:(\d+)", started)[1]
            yield address.replace("6006", port)
        finally:
            server.terminate()


def screenshot(page, name):
    if folder := os.environ.get("STEADYGPT_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/dashboard_{name}.png")


@pytest.mark.parametrize("count", [1, 5])
def test_it_opens_on_both_losses_with_the_samples_and_settings_a_click_away(project, page, count):
    with tensorboard_as_told(train(project, count)) as address:
        page.goto(address)
        charts = page.locator("tf-custom-scalar-multi-line-chart-card")
        for number, lines in enumerate([2 * count, count, count]):
            charts.nth(number).get_by_text(f"Matches ({lines})").wait_for()
        screenshot(page, f"{count}_charts")
        titles = ["Training and validation loss", "Learning rate", "Gradient norm"]
        for chart, title in zip(charts.all(), titles, strict=True):
            assert chart.get_by_text(title).first.is_visible()
            box = chart.bounding_box()
            assert box["y"] + box["height"] <= page.viewport_size["height"]
        assert page.locator("tf-smoothing-input input").first.input_value() == "0"

        page.get_by_role("tab", name="text").click()
        page.locator("tf-text-loader").get_by_text("The Ferry").first.wait_for()
        screenshot(page, f"{count}_samples")

        page.get_by_role("tab", name="hparams").click()
        table = page.locator("tf-hparams-table-view")
        for number in range(count):
            table.get_by_text(f"{project.record(number)['best_val_loss']:.4f}").first.wait_for()
        screenshot(page, f"{count}_settings")
        columns = table.locator(".table-header").all_inner_texts()
        assert "model.peak_lr" in columns[2:7]  # after the run's name and a check box
        assert columns[7] == "best_val_loss"
