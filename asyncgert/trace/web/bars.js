// Draws a row's items. For all but the standouts, the work follows the pixels and not the number of spans.

function paintLanes(pen, panel, row) {
  const { laneHeight, lanes } = row;
  const [top, height] = [row.top + PADDING, barHeight(row)];
  const first = Math.max(0, Math.floor((pen.scroll - top) / laneHeight));
  const last = Math.min(lanes.length, (pen.scroll + pen.height - top) / laneHeight);
  let drawn = new Uint8Array(0); // lanes thinner than a pixel share a line of them, and fill each just once
  for (let number = first, line; number < last; number++) {
    const lane = lanes[number];
    const y = Math.round(top + (number + 0.5) * laneHeight - height / 2);
    if (y !== line) [line, drawn] = [y, new Uint8Array(pen.width + 1)];
    let at = bisect(0, lane.length, (at) => items.end[lane[at]] >= panel.from);
    while (at < lane.length && items.start[lane[at]] <= panel.to) {
      const item = lane[at];
      const left = Math.max(gutter - 4, panel.xAt(items.start[item]));
      const right = Math.min(pen.width, panel.xAt(items.end[item]));
      const isCovered = drawn[Math.floor(left)] && drawn[Math.floor(right)] && right - left <= 2;
      if (!isCovered && !isTrouble(item) && !view.matches?.has(item) && !hadNoWait(item)) {
        paintBar(pen, item, left, y, right - left, height);
        drawn[Math.floor(left)] = drawn[Math.floor(right)] = 1;
      }
      const pixelEnd = panel.timeAt(Math.floor(right) + 1); // skip those that end within the same pixel
      at = bisect(at + 1, lane.length, (next) => items.end[lane[next]] > pixelEnd);
    }
  }
}

function paintStandouts(pen, panel, row) {
  const drawn = new Set(); // so that thousands in one place are one bar
  for (const item of row.standouts) {
    const { x, y, width, height } = panel.boxOf(row, item, STANDOUT);
    const [left, right] = [Math.max(gutter - 4, x), Math.min(pen.width, x + width)];
    const place = ((y * 8192 + Math.round(left)) * 8192 + Math.round(right)) * 2 + isTrouble(item);
    if (left >= right || y > pen.scroll + pen.height || y + height < pen.scroll || drawn.has(place)) continue;
    drawn.add(place);
    paintBar(pen, item, left, y, right - left, height);
  }
}

/** A wait for an event that had already happened, which would only clutter its stream. */
function hadNoWait(item) {
  return items.kind[item] === "event-wait" && items.outcome[item] === "ok" && durationOf(item) === 0;
}

function paintBar(pen, item, x, y, width, height) {
  const { colors } = pen;
  const outcome = items.outcome[item];
  const isPassedOver = view.matches && !view.matches.has(item);
  const isPale = outcome === "unfinished" && !isTrouble(item);
  pen.opacity = isPassedOver ? 0.2 : !isInView(item) ? 0.45 : isPale ? 0.65 : 1;
  width = Math.max(1, width - (width > STANDOUT));
  const isLarge = width > STANDOUT && height > STANDOUT;

  let ink = colors.ink;
  if (isTrouble(item)) {
    if (!isLarge) pen.box(colors.card, x - 1, y - 1, width + 2, height + 2); // a rim, among neighbours
    pen.roundBox(colors.failed, x, y, width, height);
    ink = "white";
  } else if (outcome === "cancelled" && isLarge) {
    pen.box(colors.card, x, y, width, height);
    pen.outline(colors.faint, 1, x + 0.5, y + 0.5, width - 1, height - 1, [3, 2]);
    ink = colors.faint;
  } else if (outcome === "cancelled" || isWait(item)) {
    pen.roundBox(
      isLarge ? pen.hatching : colors[outcome === "cancelled" ? "faint" : "wait"],
      x,
      y,
      width,
      height,
    );
    ink = colors.text;
  } else {
    pen.roundBox(colorOf(pen, item), x, y, width, height);
  }
  if (view.path.has(item) && (isLarge || !isTrouble(item))) {
    const mark = Math.min(3, height);
    pen.box(colors.critical, x, y + height - mark, width, mark);
  }
  if (width > 24 && height > 11) {
    const inset = Math.max(x, gutter) + 4;
    if (isPassedOver) [pen.opacity, ink] = [0.7, colors.faint];
    pen.text(ink, barLabel(item, x + width - inset - 3), inset, y + height / 2);
  }
  pen.opacity = 1;
}

/** Its title, and the fact that says most about it if there is room. */
function barLabel(item, room) {
  const [title, outcome, details] = [items.title[item], items.outcome[item], items.details[item]];
  const batch = details.batch && `batch of ${details.batch}`;
  const note =
    outcome === "ok" ? batch || (details.cache && `cache ${details.cache}`) : details.error || outcome;
  const whole = `${title} · ${note}`;
  return note && fitted(whole, room) === whole ? whole : fitted(title, room);
}

const hues = new Map();

/** Names take the palette's colours in turn, as they first appear in the trace. */
function colorOf(pen, item) {
  if (isRun(item) || items.kind[item] === "replay") return pen.colors.run;
  if (!hues.size)
    for (const name of new Set(items.name.filter((_, span) => !isWait(span)))) hues.set(name, hues.size);
  return pen.palette[(hues.get(items.name[item]) ?? 0) % pen.palette.length];
}
