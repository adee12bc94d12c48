"""`kinoray demo`, and its two runs in `kinoray predict` and `kinoray ui`.

Set KINORAY_SCREENSHOTS to a directory to keep the screenshots of the MLflow UI.
"""

import os
import shutil
import signal
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from kinoray.cluster.processes import find_free_port
from tests.support.network import is_loopback_only
from tests.support.shell import Shell

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo_shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("demo")) as shell:
        yield shell


@pytest.fixture(scope="module")
def summaries(demo_shell):
    return demo_shell.run_json("demo")


@contextmanager
def serve_ui(shell):
    """Yield the URL that `kinoray ui` prints. On exit, check that Ctrl-C stops the server and all its processes."""
    port = find_free_port()
    server = shell.start("kinoray", "ui", "--port", port)
    try:
        url = server.stdout.readline().split()[3]
        assert url.startswith(f"http://127.0.0.1:{port}/")
        yield url
    finally:
        server.send_signal(signal.SIGINT)
        server.communicate(timeout=60)
    assert server.returncode == 0
    assert not shell.list_processes()


def test_only_the_model_with_shift_recognizes_motion(summaries):
    assert summaries["with_shift"]["last"]["top1"] > 0.9
    assert summaries["without_shift"]["last"]["top1"] < 0.5


def test_demo_leaves_no_process(demo_shell, summaries):
    assert not demo_shell.list_processes()


def test_predict_accepts_a_demo_run(demo_shell, summaries):
    (prediction,) = demo_shell.run_json("predict", summaries["with_shift"]["run"], "data/demo/videos/val/up/000.mp4")
    assert sum(prediction["scores"].values()) == pytest.approx(1)
    assert not demo_shell.list_processes()


def test_ui_serves_artifacts_on_loopback(demo_shell, summaries):
    summary = summaries["with_shift"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serve_ui(demo_shell) as url:
        artifact_url = f"{url.partition('/#')[0]}/get-artifact?run_uuid={summary['mlflow_run']}&path=confusion.png"
        with opener.open(artifact_url, timeout=120) as response:
            assert response.read() == Path(summary["run"], "confusion.png").read_bytes()
        assert is_loopback_only(demo_shell)


@pytest.fixture
def page(demo_shell, summaries):
    """A browser page at the URL that `kinoray ui` prints, once it lists both runs."""
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("chromium is not on the PATH")
    expect.set_options(timeout=60_000)
    with serve_ui(demo_shell) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(url)
        for run_name in ("demo with shift", "demo without shift"):
            expect(page.get_by_role("link", name=run_name)).to_be_visible()
        assistant_close_button = page.get_by_role("button", name="Close", exact=True)
        if assistant_close_button.count():
            assistant_close_button.first.click()
        yield page


@pytest.fixture
def screenshot_directory(tmp_path):
    return Path(os.environ.get("KINORAY_SCREENSHOTS", tmp_path))


def read_metric_cell(page, column_header, row_header):
    """Return the number at the intersection of two elements. The metric grid has no row elements to select."""
    column = column_header.bounding_box()
    row = row_header.bounding_box()
    position = [column["x"] + 15, row["y"] + row["height"] / 2]
    return float(page.evaluate("([x, y]) => document.elementFromPoint(x, y).innerText", position))


def test_ui_plots_the_validation_curves(page, screenshot_directory):
    page.locator("label:has(input[value=CHART])").click()
    page.get_by_placeholder("Search metric charts").fill("^val/(top1|loss)$")
    expect(page.get_by_text("val/top1", exact=True).first).to_be_visible()
    page.wait_for_timeout(4000)  # The curves are drawn asynchronously.
    page.screenshot(path=screenshot_directory / "curves.png", clip={"x": 0, "y": 0, "width": 1100, "height": 660})


def test_ui_compares_the_two_runs(page, summaries, screenshot_directory):
    page.locator("label:has(input[value=TABLE])").click()
    page.get_by_role("checkbox", name="Select all runs").check()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text("Show diff only").first).to_be_visible()
    for switch in page.get_by_role("switch").all():
        switch.click()

    expect(page.get_by_text("crop_size", exact=True)).to_have_count(0)
    metric_link = page.get_by_role("link", name="best/top1")
    metric_link.scroll_into_view_if_needed()
    page.screenshot(path=screenshot_directory / "comparison.png")
    expect(page.get_by_role("row", name="shift False True")).to_be_visible()

    for shift_value, variant in (("True", "with_shift"), ("False", "without_shift")):
        shift_cell = page.get_by_role("cell", name=shift_value, exact=True)
        expected = summaries[variant]["best"]["top1"]
        assert read_metric_cell(page, shift_cell, metric_link) == pytest.approx(expected, abs=1e-3)
