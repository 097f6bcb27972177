"""Fixtures for the pages' tests, which a package's conftest imports. A test is skipped where its browser is missing."""

import shutil
from contextlib import suppress

import pytest
from playwright.sync_api import expect
from selenium import webdriver
from selenium.common import StaleElementReferenceException, TimeoutException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.review_browser import CHROMIUM, chromium

SECONDS_TO_WAIT = 30
expect.set_options(timeout=1000 * SECONDS_TO_WAIT)


@pytest.fixture(scope="module")
def browser():
    """A thread can run only one Playwright, so it ends with its module."""
    if not CHROMIUM:
        pytest.skip("needs chromium or google-chrome on the PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens an address in a new tab. A script's error fails the test, and so does a request to any other address."""
    context, faults = browser.new_context(viewport={"width": 1400, "height": 900}), []

    def visit(url):
        page, own = context.new_page(), (url.partition("#")[0], "blob:")
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(url)
        return page

    yield visit
    context.close()
    assert not faults


class Firefox(webdriver.Firefox):
    """Selenium's driver, since Playwright drives only its own build. These methods take CSS selectors, and wait."""

    def until(self, condition):
        waiting = WebDriverWait(self, SECONDS_TO_WAIT, 0.05, [StaleElementReferenceException])
        return waiting.until(lambda _: condition())

    def find(self, selector):
        return self.until(lambda: self.find_element(By.CSS_SELECTOR, selector))

    def texts(self, selector):
        """The visible text of each element."""
        return [element.text for element in self.find_elements(By.CSS_SELECTOR, selector)]

    def expect(self, selector, *texts):
        with suppress(TimeoutException):
            return self.until(lambda: self.texts(selector) == list(texts))
        assert self.texts(selector) == list(texts), self.texts(selector)


@pytest.fixture(scope="module")
def firefox():
    """A headless Firefox that looks up no names, so it reaches only servers on 127.0.0.1."""
    program, driver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not (program and driver):
        pytest.skip("needs firefox and geckodriver on the PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.dns.disabled", True)
    # With the driver's path, Selenium downloads nothing.
    with Firefox(options, webdriver.FirefoxService(driver)) as started:
        started.set_window_size(1400, 900)
        yield started
