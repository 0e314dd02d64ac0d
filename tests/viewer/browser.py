"""A real browser for the viewer's tests: the machine's Chromium, with WebGL in software.

`conftest.py` gives them the fixture `open_tab`.
"""

import base64
import io
import os
import shutil
import time
import warnings
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

HOST = "127.0.0.1"
PATIENCE = 120  # seconds, after which a wait fails
FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-gpu-compositing",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
]
# Each frame costs a CPU dearly, so the page gets few.
FEW_FRAMES = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 100);
window.cancelAnimationFrame = clearTimeout;
"""
CANVAS = "window.__viserMutable?.canvas"
NOTICE = "Software WebGL rendering detected"


@contextmanager
def chromium():
    """Starts the browser. Without one it skips the test, unless this is CI."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        advice = "the browser tests need Chromium on the PATH: apt-get install chromium"
        assert not os.environ.get("CI"), advice
        warnings.warn(advice, stacklevel=1)  # pytest's summary leaves out the reason for a skip
        pytest.skip(advice)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


class Tab:
    """A viewer's page, whose canvas has `scale` pixels for each of the window's, along each side.

    Attributes:
        page: Playwright's page.
        foreign_requests: The addresses on other hosts that it asked for. None is reached.
        errors: The exceptions of its scripts.
    """

    def __init__(self, browser, url, size=(800, 600), scale=0.25):
        self.foreign_requests = []
        self.errors = []
        self.page = page = browser.new_page(viewport={"width": size[0], "height": size[1]})
        page.set_default_timeout(1000 * PATIENCE)
        page.on("request", self._note)
        page.on("websocket", self._note)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.add_init_script(FEW_FRAMES)
        page.goto(f"{url}?fixedDpr={scale}")
        page.get_by_role("alert").filter(has_text=NOTICE).get_by_role("button").click()
        self.wait_until(lambda: page.evaluate(f"Boolean({CANVAS})"))

    def _note(self, request):
        if urlsplit(request.url).hostname not in (None, HOST):
            self.foreign_requests.append(request.url)

    def close(self):
        self.page.close()

    def wait_until(self, condition):
        """Calls `condition` until it gives neither `None` nor `False`, and returns that."""
        deadline = time.monotonic() + PATIENCE
        while (found := condition()) is None or found is False:
            assert time.monotonic() < deadline, f"it never happened; the page says: {self.text()}"
            self.page.wait_for_timeout(200)
        return found

    def picture(self):
        """The 3D view without the panels, as `(height, width, 3)` uint8."""
        data = self.page.evaluate(f"{CANVAS}.toDataURL()").partition(",")[2]
        drawn = Image.open(io.BytesIO(base64.b64decode(data))).convert("RGBA")
        white = Image.new("RGBA", drawn.size, "white")
        return np.asarray(Image.alpha_composite(white, drawn))[..., :3]

    def wait_for_picture(self, condition=lambda picture: picture.std() > 1):
        """Returns the first picture that meets a condition, by default that it is not blank."""
        return self.wait_until(lambda: x if condition(x := self.picture()) else None)

    def still_picture(self, condition=lambda picture: picture.std() > 1):
        """Returns the first picture that meets a condition, and is the same two frames later."""

        def is_still(picture):
            if not condition(picture):
                return False
            for _ in range(2):
                self.page.evaluate("window.__viserMutable.requestRender()")
                self.page.evaluate("new Promise(requestAnimationFrame)")
            return np.array_equal(picture, self.picture())

        return self.wait_for_picture(is_still)

    def text(self):
        """All the text that the page shows."""
        return self.page.inner_text("body")

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.text())

    def row(self, label):
        """The element that holds a label and its input."""
        return self.page.locator("label").get_by_text(label, exact=True).locator("xpath=../../..")

    def click(self, name):
        """Presses a button."""
        self.page.get_by_role("button", name=name, exact=True).click()

    def fill(self, label, value):
        """Types into a box of text or a number, or into the box beside a slider."""
        self.row(label).locator("input:visible").first.fill(str(value))

    def toggle(self, label):
        """Clicks a checkbox."""
        self.row(label).get_by_role("checkbox").click()

    def choose(self, label, option):
        """Picks the first option of a dropdown whose text contains `option`."""
        self.row(label).locator("input:visible").click()
        self.page.get_by_role("option", name=option).first.click()

    def drag(self, label, fraction):
        """Drags a slider with the mouse, to a fraction of its length from the left."""
        thumb = self.row(label).get_by_role("slider")
        thumb.hover()  # which may scroll
        track = self.row(label).locator(".mantine-Slider-track").bounding_box()
        self.page.mouse.down()
        beyond = {0: -4, 1: 4}.get(fraction, 0)
        self.page.mouse.move(track["x"] + fraction * track["width"] + beyond, track["y"], steps=2)
        self.page.evaluate("new Promise(requestAnimationFrame)")
        self.page.mouse.up()


def changed(before, after):
    """The fraction of pixels that clearly differ between two pictures."""
    return (np.abs(before.astype(int) - after).max(axis=-1) > 16).mean()
