// Draws one frame of a Panel. The work follows the pixels on screen, and not the number of spans.

class Painter {
  constructor(panel) {
    const { canvas, scroller } = panel;
    this.panel = panel;
    this.width = scroller.clientWidth;
    this.height = scroller.clientHeight;
    this.scroll = scroller.scrollTop;
    this.scale = panel.width / (panel.to - panel.from);
    canvas.style.height = `${this.height}px`;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = "11px system-ui, sans-serif";
    this.pen.textBaseline = "middle";

    const style = getComputedStyle(canvas);
    const names = "card band line text faint ink run wait critical failed cancelled memory work".split(" ");
    this.colors = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]));
    this.palette = this.colors.work.split(" ");
    this.hatching = this.hatch();
  }

  x(time) {
    return GUTTER + (time - this.panel.from) * this.scale;
  }

  box(color, x, y, width, height) {
    this.pen.fillStyle = color;
    this.pen.fillRect(x, y, width, height);
  }

  text(color, text, x, y, room) {
    const width = this.pen.measureText(text).width;
    const fitting = Math.floor((text.length * room) / width) - 2;
    if (width > room && fitting < 4) return;
    this.pen.fillStyle = color;
    this.pen.fillText(width > room ? `${text.slice(0, fitting)}…` : text, x, y, room);
  }

  hatch() {
    const tile = Object.assign(document.createElement("canvas"), { width: 5, height: 5 });
    const pen = tile.getContext("2d");
    pen.fillStyle = this.colors.wait;
    pen.globalAlpha = 0.16;
    pen.fillRect(0, 0, 5, 5);
    pen.globalAlpha = 0.45;
    for (let step = 0; step < 5; step++) pen.fillRect(step, 4 - step, 1, 1);
    return this.pen.createPattern(tile, "repeat");
  }

  paint() {
    const { pen, panel, colors } = this;
    const shown = panel.tracks.filter((track) => {
      return track.top + track.height > this.scroll && track.top < this.scroll + this.height;
    });
    pen.save();
    pen.translate(0, -this.scroll);
    for (const track of shown) this.name(track);
    pen.beginPath();
    pen.rect(GUTTER - 1, this.scroll, panel.width + 2, this.height);
    pen.clip();
    const ticks = this.ticks();
    for (const [x] of ticks) this.box(colors.line, x, this.scroll, 1, this.height);
    this.meetings();
    for (const track of shown) track.samples ? this.memory(track) : this.lanes(track);
    if (panel.hovered?.source === spans) this.causes(panel.hovered.index);
    pen.restore();

    this.box(colors.card, 0, 0, this.width, AXIS);
    this.box(colors.line, 0, AXIS - 1, this.width, 1);
    for (const [x, label] of ticks) {
      this.box(colors.line, x, 6, 1, AXIS - 6);
      if (x + 8 + pen.measureText(label).width < this.width) this.text(colors.faint, label, x + 4, 13, 200);
    }
  }

  ticks() {
    const { from, to } = this.panel;
    const rough = 110 / this.scale;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough * 0.8);
    const ticks = [];
    // Counted from 0, since adding 1 to a number past 2 ** 53 would never get anywhere.
    const timeOf = (count) => (Math.ceil(from / step) + count) * step;
    for (let count = 0; step > 0 && timeOf(count) <= to; count++) {
      ticks.push([Math.round(this.x(timeOf(count))), showTime(timeOf(count), 12)]);
    }
    return ticks;
  }

  name(track) {
    const { colors } = this;
    const y = track.top + PADDING + LANE / 2;
    if (track.isHeading) {
      this.box(colors.line, 0, track.top, this.width, track.height);
      const arrow = this.panel.folded.has(track.device) ? "▸" : "▾";
      return this.text(colors.text, `${arrow} ${track.name}`, 4, y, this.width);
    }
    if (this.panel.tracks.indexOf(track) % 2) this.box(colors.band, 0, track.top, this.width, track.height);
    const pinned = Math.min(Math.max(y, this.scroll + AXIS + LANE / 2), y + track.height - LANE - PADDING);
    this.text(track.isPath ? colors.critical : colors.text, track.name, 12, pinned, GUTTER - 20);
    if (track.lanes.length > CROWDED) {
      const label = `${track.isSqueezed ? "▸" : "▾"} ${track.lanes.length.toLocaleString("en")} lanes`;
      this.text(colors.faint, label, 12, pinned + 15, GUTTER - 20);
    }
  }

  lanes(track) {
    const { source, laneHeight, lanes } = track;
    const { from, to } = this.panel;
    const top = track.top + PADDING;
    const first = Math.max(0, Math.floor((this.scroll - top) / laneHeight));
    const last = Math.min(lanes.length, (this.scroll + this.height - top) / laneHeight);
    const height = Math.max(1, laneHeight - (laneHeight > 8 ? 2 : laneHeight > 3 ? 1 : 0));
    let drawn = new Uint8Array(0); // lanes thinner than a pixel share a row of them, and fill each just once
    for (let number = first, row; number < last; number++) {
      const lane = lanes[number];
      const y = Math.round(top + number * laneHeight);
      if (y !== row) [row, drawn] = [y, new Uint8Array(this.width + 1)];
      let at = bisect(0, lane.length, (at) => source.end[lane[at]] >= from);
      while (at < lane.length && source.start[lane[at]] <= to) {
        const left = Math.max(GUTTER - 4, this.x(source.start[lane[at]]));
        const right = Math.min(this.width, this.x(source.end[lane[at]]));
        const isCovered = drawn[Math.floor(left)] && drawn[Math.floor(right)] && right - left <= 2;
        if (!isCovered || (view.query && matches(source, lane[at]))) {
          this.bar(track, lane[at], left, y + (laneHeight > 8), right - left, height);
          drawn[Math.floor(left)] = drawn[Math.floor(right)] = 1;
        }
        // Skip those that end within the pixel just drawn, unless a search may be looking for one of them.
        const pixelEnd = view.query ? -Infinity : this.panel.timeAt(Math.floor(right) + 1);
        at = bisect(at + 1, lane.length, (next) => source.end[lane[next]] > pixelEnd);
      }
      const hung = hungIn(lane, source);
      const left = Math.max(GUTTER - 4, this.x(source.start[hung]));
      if (left < this.width) this.bar(track, hung, left, y + (laneHeight > 8), this.width - left, height);
    }
  }

  /** A band behind the ranks of each collective, where it is wide enough to tell from its neighbours. */
  meetings() {
    const { pen, panel } = this;
    for (const ids of panel.clock === "virtual" ? data.meetings : []) {
      const left = this.x(spans.start[ids.at(-1)]);
      const right = this.x(Math.min(spans.end[ids[0]], spans.end[ids.at(-1)]));
      if (right - left < 2 || right < GUTTER || left > this.width) continue;
      const middles = ids.flatMap((id) => panel.places.get(id) ?? []);
      if (middles.length < 2) continue;
      const [top, bottom] = [Math.min(...middles), Math.max(...middles)];
      pen.globalAlpha = panel.hovered?.source === spans && ids.includes(panel.hovered.index) ? 0.6 : 0.25;
      this.box(this.workColor(ids[0]), left, top, right - left - (right - left > 4), bottom - top);
    }
    pen.globalAlpha = 1;
  }

  workColor(id) {
    return this.palette[hue(spans.name[id]) % this.palette.length];
  }

  bar(track, index, x, y, width, height) {
    const { pen, colors } = this;
    const { source } = track;
    const isSpan = source === spans;
    const outcome = source.outcome[index];
    const isWait = isSpan && spans.kind[index].endsWith("-wait");
    const isBad = outcome === "failed" || (isSpan && "finding" in spans.details[index]);
    if (isWait && !isBad && outcome === "ok" && spans.end[index] === spans.start[index]) return;
    const isAside = (isSpan && !isInView(spans.run[index])) || (view.query && !matches(source, index));
    pen.globalAlpha = isAside ? (view.query ? 0.15 : 0.45) : outcome === "unfinished" ? 0.65 : 1;

    let color = isSpan && spans.kind[index] !== "replay" ? this.workColor(index) : colors.run;
    if (isWait) color = width > 4 && height > 4 ? this.hatching : colors.wait;
    if (outcome === "cancelled" && !isWait) color = colors.cancelled;
    if (isBad) color = colors.failed;
    width = Math.max(1, width - (width > 4));
    if (width > 6 && height > 6) {
      pen.beginPath();
      pen.roundRect(x, y, width, height, 2.5);
      pen.fillStyle = color;
      pen.fill();
    } else {
      this.box(color, x, y, width, height);
    }
    const mark = Math.min(3, height);
    if (isSpan && view.path.has(index)) this.box(colors.critical, x, y + height - mark, width, mark);
    if (width > 24 && height > 11) {
      const inset = Math.max(x, GUTTER) + 4;
      const ink = isWait && !isBad ? colors.text : colors.ink;
      this.text(ink, source.title[index], inset, y + height / 2, x + width - inset - 3);
    }
    pen.globalAlpha = 1;
    if (this.panel.hovered?.source === source && this.panel.hovered.index === index) {
      pen.strokeStyle = colors.text;
      pen.lineWidth = 1.5;
      pen.strokeRect(x, y, width, height);
    }
  }

  memory({ samples, peak, top, height }) {
    const { from, to } = this.panel;
    const [floor, scale] = [top + height - PADDING, (height - 2 * PADDING) / peak];
    let at = Math.max(0, bisect(0, samples.length, (at) => samples[at][1] > from) - 1);
    while (at < samples.length && samples[at][1] <= to) {
      const left = Math.max(GUTTER, Math.floor(this.x(samples[at][1])));
      let most = samples[at++][2];
      while (this.x(samples[at]?.[1]) < left + 1) most = Math.max(most, samples[at++][2]);
      const right = Math.floor(Math.min(this.width, this.x(samples[at]?.[1] ?? Infinity)));
      this.box(this.colors.memory, left, floor, 1, -most * scale);
      this.box(this.colors.memory, left, floor, right - left, -samples[at - 1][2] * scale);
    }
  }

  /** Arrows from what a span waited for, and through a wait to what ended that. */
  causes(id) {
    const before = spans.after[id];
    this.arrow(before, id, spans.start[id]);
    for (const wait of [id, before]) this.arrow(spans.blockedBy[wait], wait, spans.end[wait]);
  }

  arrow(source, target, time) {
    const { pen, panel } = this;
    if (!panel.places.has(source) || !panel.places.has(target)) return;
    const [x0, y0] = [this.x(spans.end[source]), panel.places.get(source)];
    const [x1, y1] = [this.x(time), panel.places.get(target)];
    pen.strokeStyle = pen.fillStyle = this.colors.text;
    pen.lineWidth = 1.25;
    pen.beginPath();
    pen.moveTo(x0, y0);
    pen.bezierCurveTo(x0 + 18, y0, x1 - 24, y1, x1 - 4, y1);
    pen.stroke();
    pen.beginPath();
    pen.arc(x0, y0, 2, 0, 2 * Math.PI);
    pen.moveTo(x1, y1);
    pen.lineTo(x1 - 6, y1 - 3.5);
    pen.lineTo(x1 - 6, y1 + 3.5);
    pen.fill();
  }
}

const hues = new Map();

/** Names take the palette's colours in turn, as they first appear in the trace. */
function hue(name) {
  if (!hues.size) {
    const work = new Set(spans.name.filter((_, id) => !spans.kind[id].endsWith("-wait")));
    for (const each of work) hues.set(each, hues.size);
  }
  return hues.get(name) ?? 0;
}
