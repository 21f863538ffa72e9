// One clock's timeline: where its rows lie, and its window of time. A `y` counts from the top of all the
// rows, of which the canvas shows those that have been scrolled to.

const MARGIN = 12;
const AXIS = 24;
const LANE = 18;
const PADDING = 4;
const CROWDED = 8; // a row with more lanes is squeezed into that many, until it is opened
const SHORTEST_WINDOW = 0.01;
const STANDOUT = 5; // the least width and height of trouble, and of a match

let gutter = 128; // the width of the rows' names, which all timelines share

function fitGutter() {
  const longest = tracks.reduce((most, track) => Math.max(most, widthOf(labelOf(track.name))), 0);
  gutter = Math.round(Math.min(clamp(longest + 20, 128, 240), Math.max(96, innerWidth / 4)));
}

class Panel {
  constructor(clock, title) {
    this.clock = clock;
    this.node = $("panel").content.firstElementChild.cloneNode(true);
    this.node.dataset.clock = clock;
    this.node.querySelector("b").textContent = title;
    this.scroller = this.node.querySelector(".scroller");
    this.canvas = this.node.querySelector("canvas");
    this.canvas.setAttribute(
      "aria-label",
      `${title} timeline. The arrow keys go through its rows and spans.`,
    );
    this.opened = new Set(); // the keys of crowded rows
    this.folded = new Set(); // devices
    this.scroller.onscroll = () => this.redraw();
    new ResizeObserver(() => this.redraw()).observe(this.scroller);
    $("panels").append(this.node);
  }

  /** Take the rows of what is in view, and show all of it. */
  arrange() {
    this.allRows = chooseRows(this.clock);
    const own = this.allRows.flatMap((row) => row.lanes.flat()).filter(isInView);
    const times = own.flatMap((item) => [items.start[item], items.end[item]]);
    if (!own.length && view.run < 0) {
      for (const row of this.allRows)
        if (row.moments) times.push(row.moments[0].time, row.moments.at(-1).time);
    }
    this.first = times.reduce((a, b) => Math.min(a, b), Infinity);
    this.last = times.reduce((a, b) => Math.max(a, b), this.first + 0.001);
    if (own.some(isHung)) this.last += Math.max((this.last - this.first) / 6, 1); // room to see it
    this.node.hidden = !times.length;
    this.stack();
    this.fit();
  }

  stack() {
    this.rows = this.allRows.filter((row) => row.role === "heading" || !this.folded.has(row.device));
    this.middles = new Map(); // the `y` of each item in its own track, which all tracks share
    let top = AXIS;
    for (const row of this.rows) {
      const count = row.lanes.length;
      row.isSqueezed = count > CROWDED && !this.opened.has(row.key);
      const share = (LANE * CROWDED) / count;
      row.laneHeight = row.isSqueezed ? Math.floor(share) || share : LANE;
      row.height = 2 * PADDING + ({ memory: 2 * LANE, heading: LANE }[row.role] ?? count * row.laneHeight);
      row.top = top;
      top += row.height;
      row.middles = row.role === "path" ? new Map() : this.middles;
      for (const [number, lane] of row.lanes.entries()) {
        for (const item of lane) row.middles.set(item, row.top + PADDING + (number + 0.5) * row.laneHeight);
      }
    }
    this.canvas.parentNode.style.height = `${top}px`;
    this.redraw();
  }

  canToggle(row) {
    return row.role === "heading" || row.lanes.length > CROWDED;
  }

  /** Fold a device or open a crowded row, or undo that. */
  toggle(row) {
    const [set, key] = row.role === "heading" ? [this.folded, row.device] : [this.opened, row.key];
    if (!set.delete(key)) set.add(key);
    this.stack();
  }

  /** The row of the item's own track, which is unfolded if need be. */
  uncover(item) {
    const row = this.allRows.find((row) => row.track === items.track[item]);
    if (this.folded.delete(row?.device)) this.stack();
    return row;
  }

  get right() {
    return this.scroller.clientWidth - MARGIN;
  }

  /** Pixels for each microsecond. It is kept for a frame, as asking for a width is slow. */
  measure() {
    this.scale = Math.max(1, this.right - gutter) / (this.to - this.from);
  }

  xAt(time) {
    return gutter + (time - this.from) * this.scale;
  }

  timeAt(x) {
    return this.from + (x - gutter) / this.scale;
  }

  endOf(item) {
    return isHung(item) ? this.last : items.end[item];
  }

  /** Where an item is drawn. One that is thinner or lower than `least` is widened about its middle. */
  boxOf(row, item, least = 0) {
    const left = this.xAt(items.start[item]);
    const width = Math.max(0, this.xAt(this.endOf(item)) - left);
    const height = Math.max(least, barHeight(row));
    const growth = Math.max(0, least - width);
    return {
      x: left - growth / 2,
      y: Math.round(row.middles.get(item) - height / 2),
      width: width + growth,
      height,
    };
  }

  show(from, to) {
    const length = Math.min(Math.max(to - from, SHORTEST_WINDOW), this.last - this.first);
    this.from = clamp(from, this.first, this.last - length);
    this.to = this.from + length;
    this.node.querySelector("h2 span").textContent = `${this.clock} clock · ${showTime(length)}`;
    this.measure();
    this.redraw();
  }

  fit() {
    this.show(this.first, this.last);
  }

  zoom(factor, about = (this.from + this.to) / 2) {
    factor = Math.max(factor, SHORTEST_WINDOW / (this.to - this.from));
    this.show(about - (about - this.from) * factor, about + (this.to - about) * factor);
  }

  pan(pixels) {
    this.show(this.from + pixels / this.scale, this.to + pixels / this.scale);
  }

  /** Pan if nothing of that time is in the window. */
  panTo(start, end) {
    const half = (this.to - this.from) / 2;
    if (end < this.from || start > this.to) this.show(start - half, start + half);
  }

  /** Zoom to that time and some around it, unless it is easy to see as it is. */
  zoomTo(start, end) {
    const length = end - start;
    if (start >= this.from && end <= this.to && length * this.scale >= 24) return;
    const context = (this.last - this.first) / 500;
    const half = (length ? clamp(context, 4 * length, 40 * length) : context) / 2;
    this.show(start + length / 2 - half, start + length / 2 + half);
  }

  scrollTo(y) {
    const { scroller } = this;
    const isVisible =
      y - LANE / 2 >= scroller.scrollTop + AXIS && y + LANE / 2 <= scroller.scrollTop + scroller.clientHeight;
    if (!isVisible) scroller.scrollTop = y - scroller.clientHeight / 2;
    this.node.scrollIntoView({ block: "nearest" });
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      if (this.node.hidden) return;
      this.measure();
      paint(this);
      if (view.isCursorDescribed && view.cursor?.panel === this) describeCursor();
    });
  }
}

function barHeight({ laneHeight }) {
  return Math.max(1, laneHeight - (laneHeight > 8 ? 2 : laneHeight > 3 ? 1 : 0));
}
