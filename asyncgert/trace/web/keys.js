// The keyboard. Its keys work wherever the focus is, except in the search box.

const ZOOMS = { w: 0.7, "+": 0.7, "=": 0.7, s: 1 / 0.7, "-": 1 / 0.7 };
const PANS = { a: -80, d: 80 };
const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
const ROW_STEPS = { ArrowUp: -1, ArrowDown: 1 };

function listenToKeys() {
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
    if (event.key === "Escape") return view.run < 0 ? hideDetails() : showRun(-1);
    if (event.target !== $("search") && (pressAnywhere(event) || pressInTimeline(event)))
      event.preventDefault();
  });
  for (const panel of panels) {
    panel.canvas.onfocus = () => {
      view.lastPanel = panel;
      if (panel.canvas.matches(":focus-visible")) moveCursor(cursorIn(panel));
    };
    panel.canvas.onblur = () => view.isCursorDescribed && hideDetails();
  }
}

const lastPanel = () => (view.lastPanel?.node.hidden === false ? view.lastPanel : shownPanels()[0]);

/** Returns whether the key was one of these. */
function pressAnywhere({ key, shiftKey }) {
  const [letter, panel] = [key.toLowerCase(), lastPanel()];
  if (key === "/") $("search").select();
  else if (letter === "n") stepThroughMatches(shiftKey ? -1 : 1);
  else if (panel && letter in ZOOMS) panel.zoom(ZOOMS[letter], zoomCentre(panel));
  else if (panel && letter in PANS) panel.pan(PANS[letter]);
  else if (panel && letter === "f") panel.fit();
  else return false;
  return true;
}

/** With the focus elsewhere, left and right enter a timeline, and the other keys still scroll the page. */
function pressInTimeline({ key, target }) {
  const panel = panels.find((panel) => panel.canvas === target);
  if (!panel) {
    if (target.closest?.("tr") || !/^Arrow(Left|Right)/.test(key) || !lastPanel()) return false;
    moveCursor(cursorIn(lastPanel()));
  } else if (key in STEPS || key in ROW_STEPS) {
    const spot = cursorIn(panel);
    moveCursor(
      spot !== view.cursor ? spot : key in STEPS ? along(spot, STEPS[key]) : across(spot, ROW_STEPS[key]),
    );
  } else if (key === "Enter" || key === " ") {
    const spot = (view.cursor = cursorIn(panel));
    if (key === "Enter" && spot.item >= 0) showRunOf(spot.item);
    else if (panel.canToggle(spot.row)) toggleRow(spot);
    moveCursor(view.cursor);
  } else {
    return false;
  }
  if (view.cursor.panel !== panel) focusCursor();
  return true;
}

/** Where the cursor is, or else where it would enter this timeline. */
function cursorIn(panel) {
  return view.cursor?.panel === panel ? view.cursor : spotNear(panel, panel.rows[0], panel.from);
}

/** The next item or moment of the same row. */
function along(spot, step) {
  const { row, item, moment } = spot;
  if (row.role === "memory") return { ...spot, moment: clamp(moment + step, 0, row.moments.length - 1) };
  if (row.role === "heading") return spot;
  const at = bisect(0, row.items.length, (at) => row.items[at] >= item);
  return { ...spot, item: row.items[clamp(at + step, 0, row.items.length - 1)] };
}

/** The row above or below, which may be in the other timeline, at about the same time. */
function across(spot, step) {
  const rows = shownPanels().flatMap((panel) => panel.rows.map((row) => ({ panel, row })));
  const { panel, row } = rows[rows.findIndex(({ row }) => row === spot.row) + step] ?? {};
  if (!row) return spot;
  return spotNear(panel, row, panel === spot.panel ? Math.max(panel.from, timesOfSpot(spot)[0]) : panel.from);
}

function spotNear(panel, row, time) {
  if (row.role === "heading") return { panel, row };
  if (row.role === "memory") return { panel, row, moment: Math.max(0, momentAt(row, time)) };
  const distance = (item) => Math.abs(items.start[item] - time);
  return { panel, row, item: nearest(row.items.toReversed(), distance, Infinity) };
}

/** Zooming keeps the cursor where it is, if that is in the window. */
function zoomCentre(panel) {
  const [start, end] = view.cursor?.panel === panel ? timesOfSpot(view.cursor) : [];
  const middle = (start + end) / 2;
  return middle >= panel.from && middle <= panel.to ? middle : undefined;
}
