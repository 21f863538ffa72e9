// The tooltip, which describes the spot under the mouse or the cursor.

const FAILURE = ["error", "raised_at", "message"];
const TIMES = ["loop_blocked", "released_at"];

function itemFacts(item) {
  const [kind, outcome, details, run] = [
    items.kind[item],
    items.outcome[item],
    items.details[item],
    items.run[item],
  ];
  const track = items.track[item];
  const most = roomInWindow();
  const named = (span) => {
    const other = items.run[span];
    return span >= 0 && items.title[span] + (other >= 0 && other !== run ? ` of ${items.title[other]}` : "");
  };
  const detail = (name) => {
    const value = details[name] ?? [];
    const lines =
      TIMES.includes(name) && typeof value === "number" ? [showTime(value)] : [value].flat().map(String);
    // The whole of a finding is at the top of the page.
    const shown =
      name === "finding"
        ? lines.flatMap((text) => text.split("\n")).filter((line) => /^\S/.test(line))
        : lines;
    return [
      name.replaceAll("_", " "),
      shown.map((line) => shorten(line, name === "message" ? 3 * most : most)).join("\n"),
    ];
  };
  const [blocker, delay] = [named(items.blockedBy[item]), items.delay[item]];
  const facts = [
    ["kind", kind + (view.path.has(item) ? ", on the critical path" : "")],
    ["run", !isRun(item) && items.title[run]],
    ["time", `${showTime(durationOf(item))}, from ${showTime(items.start[item], 7)}`],
    ["outcome", outcome !== "ok" && outcome],
  ];
  const links = [
    [track.clock === "wall" ? "ready for" : "queued for", delay > 0 && showTime(delay)],
    ["inside", isRun(item) && items.title[parentOf(item)]],
    ["after", named(items.after[item])],
    ["blocked by", blocker],
    ["stream", track.device && track.name],
  ];
  const brief = ([name, text]) => [name, text && shorten(text, most)];
  const others = Object.keys(details).filter((name) => !FAILURE.includes(name) && details[name] !== blocker);
  return [...facts.map(brief), ...FAILURE.map(detail), ...links.map(brief), ...others.map(detail)];
}

function rowFacts({ panel, row }) {
  const count = row.role === "heading" ? 0 : row.items.length;
  const isOpen = row.role === "heading" ? !panel.folded.has(row.device) : !row.isSqueezed;
  return [
    [row.track === RUNS_TRACK ? "runs" : "spans", count && showCount(count)],
    [isOpen ? "to fold" : "to open", panel.canToggle(row) && "click, or press Space"],
  ];
}

/** Beside the point (x, y) of the window, and within the window. */
function describe(spot, x, y) {
  const { row, item, moment } = spot;
  const facts =
    item >= 0 ? itemFacts(item) : moment === undefined ? rowFacts(spot) : memoryFacts(row, moment);
  const cells = facts.flatMap(([name, text]) => (text ? [element("dt", name), element("dd", text)] : []));
  const content = element("div", [
    element("b", shorten(items.title[item] ?? row.name, 400)),
    element("dl", cells),
  ]);
  const tip = $("tip");
  // Only if it is new, or a screen reader would say it again for each frame.
  if (content.textContent !== tip.textContent) tip.replaceChildren(content);
  tip.hidden = false;
  tip.style.left = "0"; // so that its width is not squeezed by where it last was
  const [width, height, room] = [tip.offsetWidth, tip.offsetHeight, document.documentElement.clientWidth];
  const beside = (at, size, isAfter, end) => clamp(isAfter ? at + 16 : at - 16 - size, 4, end - size - 4);
  tip.style.left = `${beside(x, width, x + width + 20 < room || x < room / 2, room)}px`;
  tip.style.top = `${beside(y, height, y < innerHeight / 2, innerHeight)}px`;
}

function describeCursor() {
  const { panel } = view.cursor;
  const [box, frame] = [boxOfSpot(view.cursor), panel.canvas.getBoundingClientRect()];
  const x = frame.left + box.x + Math.min(box.width, 40);
  const y = frame.top + box.y + box.height / 2 - panel.scroller.scrollTop;
  const isVisible =
    box.width > 0 && y > Math.max(0, frame.top + AXIS) && y < Math.min(innerHeight, frame.bottom);
  if (isVisible) describe(view.cursor, x, y);
  else $("tip").hidden = true;
}

function hideDetails() {
  view.isCursorDescribed = false;
  view.hovered = null;
  $("tip").hidden = true;
  redrawAll();
}
