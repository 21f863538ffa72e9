// Draws one frame of a Panel: the rows' names, what lies behind and above their items, and the axis.

function paint(panel) {
  const pen = new Pen(panel);
  const { context } = pen;
  const rows = panel.rows.filter(
    (row) => row.top + row.height > pen.scroll && row.top < pen.scroll + pen.height,
  );
  const ticks = ticksOf(panel);
  context.save();
  context.translate(0, -pen.scroll);
  for (const row of rows) paintName(pen, panel, row);
  context.beginPath();
  context.rect(gutter - 4, pen.scroll, panel.right - gutter + 8, pen.height);
  context.clip();
  for (const [x] of ticks) pen.box(pen.colors.line, x, pen.scroll, 1, pen.height);
  if (panel.clock === "virtual") paintMeetings(pen, panel);
  for (const row of rows) {
    if (row.role === "memory") paintMemory(pen, panel, row);
    paintLanes(pen, panel, row);
    paintStandouts(pen, panel, row);
  }
  paintPointers(pen, panel);
  context.restore();
  paintAxis(pen, panel, ticks);
}

function ticksOf(panel) {
  const { from, to } = panel;
  const rough = 110 / panel.scale;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough * 0.8);
  const ticks = [];
  // Counted from 0, since adding 1 to a number past 2 ** 53 would never get anywhere.
  const timeOf = (count) => (Math.ceil(from / step) + count) * step;
  for (let count = 0; step > 0 && timeOf(count) <= to; count++) {
    ticks.push([Math.round(panel.xAt(timeOf(count))), showTime(timeOf(count), 12)]);
  }
  return ticks;
}

/** It has a pointer above each standout, also one whose row is folded or scrolled away. */
function paintAxis(pen, panel, ticks) {
  const { colors } = pen;
  pen.box(colors.card, 0, 0, pen.width, AXIS);
  pen.box(colors.line, 0, AXIS - 1, pen.width, 1);
  for (const [x, label] of ticks) {
    pen.box(colors.line, x, 6, 1, AXIS - 6);
    if (x + 8 + widthOf(label) < pen.width) pen.text(colors.faint, label, x + 4, 11);
  }
  const marks = new Map();
  for (const row of panel.allRows) {
    for (const item of row.standouts) {
      const x = Math.round(panel.xAt(items.outcome[item] === "failed" ? items.end[item] : items.start[item]));
      if (x < gutter || x > panel.right) continue;
      if (isTrouble(item) || !marks.has(x)) marks.set(x, isTrouble(item) ? colors.failed : colors.focus);
    }
  }
  for (const [x, color] of marks) pen.polygon(color, [x - 4, AXIS - 7], [x + 4, AXIS - 7], [x, AXIS]);
}

function paintName(pen, panel, row) {
  const { colors } = pen;
  const isHeading = row.role === "heading";
  if (isHeading || panel.rows.indexOf(row) % 2) {
    pen.box(isHeading ? colors.line : colors.band, 0, row.top, pen.width, row.height);
  }
  if (view.cursor?.row === row) pen.box(colors.focus, 0, row.top + 1, 3, row.height - 2);
  const first = row.top + PADDING + LANE / 2;
  if (isHeading) {
    const label = `${panel.folded.has(row.device) ? "▸" : "▾"} ${row.label}`;
    return pen.text(colors.text, fitted(label, pen.width - 12), 6, first);
  }
  // The name of a tall row stays in view.
  const y = clamp(pen.scroll + AXIS + LANE / 2, first, first + row.height - LANE - PADDING - 15);
  pen.text(row.role === "path" ? colors.critical : colors.text, fitted(row.label, gutter - 20, 0.5), 12, y);
  if (row.role === "memory") {
    pen.text(colors.faint, `peak ${showBytes(row.peak)}`, 12, y + 15);
  } else if (panel.canToggle(row)) {
    pen.text(colors.faint, `${row.isSqueezed ? "▸" : "▾"} ${showCount(row.lanes.length)} lanes`, 12, y + 15);
  }
}

/** A band behind the ranks of each collective, where it is wide enough to tell from its neighbours. */
function paintMeetings(pen, panel) {
  for (const parts of data.meetings) {
    const left = panel.xAt(items.start[parts.at(-1)]);
    const right = panel.xAt(Math.min(items.end[parts[0]], items.end[parts.at(-1)]));
    if (right - left < 2 || right < gutter || left > pen.width) continue;
    const middles = parts.flatMap((part) => panel.middles.get(part) ?? []);
    if (middles.length < 2) continue;
    const [top, bottom] = [Math.min(...middles), Math.max(...middles)];
    pen.opacity = parts.includes(view.hovered?.item) ? 0.6 : 0.25;
    pen.box(colorOf(pen, parts[0]), left, top, right - left - (right - left > 4), bottom - top);
  }
  pen.opacity = 1;
}

/** The marks of the mouse and of the cursor, and arrows from what the described span waited for. */
function paintPointers(pen, panel) {
  const { cursor, hovered } = view;
  const described = view.isCursorDescribed ? cursor : hovered;
  if (described?.panel === panel && described.item >= 0) {
    const [span, before] = [described.item, items.after[described.item]];
    paintArrow(pen, panel, before, span, items.start[span]);
    for (const wait of [span, before]) paintArrow(pen, panel, items.blockedBy[wait], wait, items.end[wait]);
  }
  if (hovered?.panel === panel && hovered.item >= 0) {
    const { x, y, width, height } = boxOfSpot(hovered);
    pen.outline(pen.colors.text, 1.5, x, y, width, height);
  }
  if (cursor?.panel === panel) {
    const { x, y, width, height } = boxOfSpot(cursor);
    pen.outline(pen.colors.card, 2, x - 1, y - 1, width + 2, height + 2);
    pen.outline(pen.colors.focus, 2, x - 2, y - 2, width + 4, height + 4);
  }
}

function paintArrow(pen, panel, source, target, time) {
  const { middles } = panel;
  if (!middles.has(source) || !middles.has(target)) return;
  const near = (x) => clamp(x, -pen.width, 2 * pen.width); // a canvas gives up on huge numbers
  const [x0, x1] = [near(panel.xAt(items.end[source])), near(panel.xAt(time))];
  pen.arrow(pen.colors.text, x0, middles.get(source), x1, middles.get(target));
}
