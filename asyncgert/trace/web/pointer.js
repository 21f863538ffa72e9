// The mouse, and fingers.

const REACH = 3; // how many pixels the mouse may miss an item by

function spotAt(panel, { offsetX: x, offsetY }) {
  const y = offsetY + panel.scroller.scrollTop;
  const row = offsetY > AXIS && panel.rows.find((row) => y >= row.top && y < row.top + row.height);
  if (!row) return null;
  if (row.role === "heading" || x < gutter - REACH) return { panel, row };
  if (row.role === "memory") return { panel, row, moment: momentAt(row, panel.timeAt(x + REACH)) };
  const item = standoutAt(panel, row, x, y) ?? itemAt(panel, row, x, y);
  return item === undefined ? null : { panel, row, item };
}

/** They are drawn larger than they are, and on top, so they come first. */
function standoutAt(panel, row, x, y) {
  const distance = (item) => {
    const box = panel.boxOf(row, item, STANDOUT);
    const isOnIt =
      Math.abs(y - box.y - box.height / 2) <= box.height / 2 + 1 &&
      x >= box.x - 1 &&
      x <= box.x + box.width + 1;
    return isOnIt ? Math.abs(x - box.x - box.width / 2) : Infinity;
  };
  return nearest(row.standouts, distance, Number.MAX_VALUE);
}

function itemAt(panel, row, x, y) {
  const lane = row.lanes[Math.floor((y - row.top - PADDING) / row.laneHeight)] ?? [];
  const time = panel.timeAt(x);
  const next = bisect(0, lane.length, (at) => items.end[lane[at]] >= time);
  const distance = (item) => Math.max(items.start[item] - time, time - items.end[item]);
  return nearest(lane.slice(Math.max(0, next - 1), next + 1), distance, REACH / panel.scale);
}

function nearest(candidates, distanceOf, most) {
  let found;
  for (const each of candidates) {
    const distance = distanceOf(each);
    if (distance <= most) [found, most] = [each, distance];
  }
  return found;
}

const isToggle = (spot) => spot && spot.item === undefined && spot.panel.canToggle(spot.row);

function hover(panel, event) {
  const spot = spotAt(panel, event);
  const hadItem = view.isCursorDescribed || view.hovered?.item >= 0;
  Object.assign(view, { hovered: spot, isCursorDescribed: false, lastPanel: panel });
  panel.canvas.style.cursor = spot?.item >= 0 || isToggle(spot) ? "pointer" : "";
  if (spot) describe(spot, event.clientX, event.clientY);
  else $("tip").hidden = true;
  if (hadItem || spot?.item >= 0) redrawAll();
}

// The first click of a double-click may show a run or fold a device, after which the second falls on
// something else. So the second is caught wherever it falls, and takes back the first.
let finishDoubleClick = null;

function click(panel, event) {
  const [spot, { run, cursor }] = [spotAt(panel, event), view];
  const windows = panels.map(({ from, to, scroller }) => [from, to, scroller.scrollTop]);
  if (spot?.item >= 0) {
    view.cursor = spot;
    showRunOf(spot.item);
  } else if (isToggle(spot)) {
    toggleRow(spot);
    hideDetails();
  }
  redrawAll();
  finishDoubleClick = () => {
    if (isToggle(spot)) toggleRow(spot);
    view.cursor = cursor;
    if (view.run !== run) showRun(run);
    panels.forEach((each, at) => {
      each.show(windows[at][0], windows[at][1]);
      each.scroller.scrollTop = windows[at][2];
    });
    panel.fit();
    finishDoubleClick = () => panel.fit(); // for a third click
  };
}

function listenForDoubleClicks() {
  const second = (event) => {
    if (event.detail < 2) finishDoubleClick = null;
    if (!finishDoubleClick) return;
    event.preventDefault(); // which would select text, or move the focus
    event.stopPropagation();
    if (event.type === "click") finishDoubleClick();
  };
  for (const type of ["mousedown", "click"]) addEventListener(type, second, { capture: true });
}

function listenToPointer(panel) {
  const { canvas, scroller } = panel;
  const [zoomOut, zoomIn, fit] = panel.node.querySelectorAll("button");
  zoomOut.onclick = () => panel.zoom(2, zoomCentre(panel));
  zoomIn.onclick = () => panel.zoom(0.5, zoomCentre(panel));
  fit.onclick = canvas.ondblclick = () => panel.fit();

  canvas.onwheel = (event) => {
    if (event.offsetX < gutter) return; // over the names, the wheel scrolls
    event.preventDefault();
    const { deltaX, deltaY, ctrlKey: isPinch } = event;
    if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) panel.pan(deltaX || deltaY);
    else panel.zoom(Math.exp(deltaY * (isPinch ? 0.004 : 0.002)), panel.timeAt(event.offsetX));
    hover(panel, event);
  };

  let [last, travelled] = [null, 0]; // of a drag
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    [last, travelled] = [event, 0];
  };
  canvas.onpointermove = (event) => {
    if (!last) return hover(panel, event);
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    [last, travelled] = [event, travelled + Math.hypot(dx, dy)];
    scroller.scrollTop -= dy;
    panel.pan(-dx);
    hideDetails();
  };
  canvas.onpointerup = canvas.onpointercancel = canvas.onlostpointercapture = () => (last = null);
  canvas.onclick = (event) => travelled < 4 && click(panel, event);
  canvas.onpointerleave = () => view.isCursorDescribed || hideDetails();
}
