"""Somebody who looks at the page and uses it. They know only what is on the screen, and not its scripts."""

import io
from typing import NamedTuple

from PIL import Image

GUTTER, MARGIN = 128, 12  # left and right of a timeline whose names are short
# Keeps the texts of each canvas's latest frame, with their places.
WATCH_CANVASES = """
const pen = CanvasRenderingContext2D.prototype, { fillText, scale } = pen;
pen.scale = function (...args) { this.canvas.texts = []; scale.apply(this, args); };
pen.fillText = function (text, x, y) {
    if (text) this.canvas.texts.push([text, x, y + this.getTransform().f, this.measureText(text).width]);
    fillText.call(this, text, x, y);
};
"""
NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
READ_TIP = """tip => tip.hidden ? null : Object.fromEntries([
    ["title", tip.querySelector("b").textContent],
    ...[...tip.querySelectorAll("dt")].map(name => [name.textContent, name.nextSibling.textContent]),
])"""


class Text(NamedTuple):
    text: str
    x: float
    y: float
    width: float


class User:
    def __init__(self, page):
        self.page = page

    def tip(self):
        return self.page.eval_on_selector("#tip", READ_TIP)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        return self.tip()

    def find(self, query):
        self.page.get_by_role("searchbox").fill(query)
        return self.read("#count")

    def read(self, selector):
        return self.page.locator(selector).text_content()

    def window(self, clock):
        return self.read(f"[data-clock={clock}] h2 span")

    def table(self, title):
        return self.page.locator("section", has=self.page.get_by_role("heading", name=title)).locator(
            "tbody tr"
        )

    def canvas(self, clock):
        return self.page.locator(f"[data-clock={clock}] canvas")

    def texts(self, clock):
        found = self.canvas(clock).evaluate(f"async canvas => (await {NEXT_FRAME}, canvas.texts)")
        return [Text(*each) for each in found]

    def rows(self, clock):
        """The height of each row's name. A second line under a name is left out."""
        names = [each for each in self.texts(clock) if each.x <= 12]
        return [each for each in names if not (each.text.startswith("peak ") or each.text.endswith(" lanes"))]

    def row(self, clock, name):
        return next(each.y for each in self.rows(clock) if each.text.lstrip("▾▸ ") == name)

    def point(self, clock, x, y):
        """An `x` of up to 1 is a share of the time axis."""
        box = self.canvas(clock).bounding_box()
        return box["x"] + (GUTTER + x * (box["width"] - GUTTER - MARGIN) if x <= 1 else x), box["y"] + y

    def hover(self, clock, x, y=36):
        """By default over the first row, the critical path."""
        self.page.mouse.move(*self.point(clock, x, y))
        return self.tip()

    def picture(self, clock):
        self.page.evaluate(NEXT_FRAME)
        return Image.open(io.BytesIO(self.page.screenshot(clip=self.canvas(clock).bounding_box()))).convert(
            "RGB"
        )

    def color(self, name):
        text = self.page.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")
        return tuple(bytes.fromhex(text.strip("# ")))


def places_of(color, picture, y):
    """Along one line of the picture."""
    return [x for x in range(picture.width) if picture.getpixel((x, y)) == color]
