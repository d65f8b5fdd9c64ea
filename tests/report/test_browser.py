"""The report and the notebook display, opened from a file in headless Chromium."""

import os
import re
import shutil

import pytest
import torch

import ganinverse as gi
from ganinverse.geometry import Layout
from ganinverse.posterior.diagnostics import Diagnostics, PredictiveCheck
from ganinverse.posterior.draws import FieldDraws
from ganinverse.posterior.notebook import render_posterior

pytestmark = pytest.mark.slow

MARKUP = "</title><script>document.title='ran'</script><img src='probe.png'><b>&amp; $x_{$"
LONG_NAME = "/data/" + "plate_7_" * 30 + ".csv"
TEXT_KEYS = ("title", "field", "measurement", "length", "note", "file", "warning", "model")
TEXT = {key: f"{key} {MARKUP}" for key in TEXT_KEYS}


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    skip_or_fail = pytest.fail if os.environ.get("GANINVERSE_REQUIRE_BROWSER") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ModuleNotFoundError:
        skip_or_fail("needs playwright: pip install playwright")
    if executable is None:
        skip_or_fail("needs chromium on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic"]
        )
        yield chromium
        chromium.close()


@pytest.fixture(scope="module")
def posterior():
    rng = torch.Generator().manual_seed(0)
    fields = torch.randn(20, 6, 9, generator=rng)
    readings = torch.tensor([1.0, torch.nan, 2.0])
    return gi.Posterior(
        FieldDraws(lambda: iter([fields])),
        readings,
        Diagnostics(
            fit=PredictiveCheck(readings, readings, 1.0, True, ()), advisories=(TEXT["warning"],)
        ),
        Layout(extent=(0.0, 1.0, 0.0, 1.0), sensors=torch.rand(3, 2, generator=rng)),
        {"model": TEXT["model"]},
    )


@pytest.fixture(scope="module")
def report(posterior, tmp_path_factory):
    return gi.write_report(
        posterior,
        tmp_path_factory.mktemp("browser") / "report.html",
        title=TEXT["title"],
        truth=posterior.mean,
        compare=posterior,
        labels={key: TEXT[key] for key in ("field", "measurement", "length")},
        notes={TEXT["note"]: TEXT["file"], "Measurement": LONG_NAME},
    )


def load_page(browser, path):
    """Load `path`, and assert that the page makes no other request and logs no message."""
    page = browser.new_page(offline=True)
    requests = []
    messages = []
    page.on("request", lambda request: requests.append(request.url))
    # What the page's own policy blocks never becomes a request, but it is logged.
    page.on("console", lambda message: messages.append(message.text))
    page.goto(path.as_uri(), wait_until="load")
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert messages == []
    return page


def get_image_widths(page):
    return page.evaluate(
        "Promise.all([...document.images].map(img => img.decode().then(() => img.naturalWidth)))"
    )


def test_the_images_decode_and_markup_is_escaped(browser, report):
    page = load_page(browser, report)
    widths = get_image_widths(page)
    assert len(widths) == 4
    assert min(widths) > 1000
    assert page.title() == TEXT["title"]
    assert page.locator("script, b").count() == 0
    page_text = page.inner_text("body")
    assert [key for key in TEXT_KEYS if TEXT[key] not in page_text] == ["length"]


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("screen", 1400), ("print", 680)])
def test_nothing_overflows(browser, report, media, width):
    page = load_page(browser, report)
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_prints_with_every_figure(browser, report):
    pdf = load_page(browser, report).pdf(format="A4")
    assert 2 <= len(re.findall(rb"/Type /Page\b", pdf)) <= 4
    assert len(re.findall(rb"/Subtype /Image", pdf)) >= 4


def test_the_notebook_display_shows_its_images_and_plain_text(browser, posterior, tmp_path):
    path = tmp_path / "cell.html"
    path.write_text(
        render_posterior(
            posterior.draws, posterior.diagnostics, posterior.layout, posterior.settings
        )
    )
    page = load_page(browser, path)
    assert get_image_widths(page) == [9, 9]
    assert TEXT["warning"] in page.inner_text("body")
    assert TEXT["model"] in page.inner_text("body")
