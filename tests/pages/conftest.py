"""Headless browsers that reach nothing but files and this machine."""

import shutil

import pytest

CHROMIUM_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TIMEOUT = 120_000  # milliseconds, for a loaded machine


def installed(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"these tests need {' or '.join(names)} on the PATH"
    return path


@pytest.fixture(scope="module")
def playwright():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT)
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def chromium(playwright):
    path = installed("chromium", "chromium-browser")
    return playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    from tests.pages.firefox import firefox_tab

    with firefox_tab(installed("firefox-esr", "firefox"), tmp_path_factory.mktemp("ff")) as tab:
        yield tab


@pytest.fixture
def page(chromium):
    page, errors = chromium.new_page(), []
    page.set_default_timeout(TIMEOUT)
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    is_report = page.url.startswith("file:")
    page.close()
    assert not (is_report and errors)


@pytest.fixture(params=[1280, 390])
def width(page, request):
    page.set_viewport_size({"width": request.param, "height": 800})
    return request.param
