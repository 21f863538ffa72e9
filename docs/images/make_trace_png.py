"""Makes trace.png. From the project's root: python -m docs.images.make_trace_png"""

import asyncio
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from examples.traced_service import main

trace = asyncio.run(main())
[run] = [run for run in trace.runs if run.label == "request 5"]
wait = max(
    (span for span in trace.spans if span.run == run and span.kind == "key-wait"),
    key=lambda span: span.duration,
)

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    trace.save(file := Path(folder, "run.html"))
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1280, "height": 860}, device_scale_factor=1.5)
    page.goto(file.as_uri())

    # Hover over that wait, near its end: try each lane from the bottom up.
    box = page.locator("[data-clock=wall] canvas").bounding_box()
    x = box["x"] + 128 + (box["width"] - 140) * (wait.end - 500) / max(run.end for run in trace.runs)
    for y in range(int(box["height"]) - 12, 0, -18):
        page.mouse.move(x, box["y"] + y)
        if page.get_by_role("tooltip").filter(has_text=wait.name).is_visible():
            break
    page.wait_for_timeout(200)
    height = page.locator("#tables").bounding_box()["y"] - 2
    page.screenshot(
        path=Path(__file__).with_name("trace.png"), clip={"x": 0, "y": 0, "width": 1280, "height": height}
    )
