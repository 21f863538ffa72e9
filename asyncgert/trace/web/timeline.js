// One clock's timeline: its rows, its window of time, and the pointer. paint.js draws it.

const GUTTER = 128;
const MARGIN = 12;
const AXIS = 24;
const LANE = 18;
const PADDING = 4;
const CROWDED = 8; // a track with more lanes is squeezed into that many, until its name is clicked

/** The first place from `low` to `high` at which `isPast` holds. */
function bisect(low, high, isPast) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

class Panel {
  constructor(clock, title) {
    this.clock = clock;
    this.node = $("panel").content.firstElementChild.cloneNode(true);
    this.node.dataset.clock = clock;
    this.node.querySelector("b").textContent = title;
    this.scroller = this.node.querySelector(".scroller");
    this.canvas = this.node.querySelector("canvas");
    this.expanded = new Set();
    this.folded = new Set(); // devices
    this.hovered = null;
    $("panels").append(this.node);
    this.listen();
  }

  /** Choose the rows for what is in view: one run comes with the spans that it waited for. */
  arrange() {
    const awaited = new Set(spans.blockedBy.filter((_, id) => view.run >= 0 && isInView(spans.run[id])));
    const isShown = (id) => isInView(spans.run[id]) || awaited.has(id);
    const kept = (lanes, test) => lanes.map((lane) => lane.filter(test)).filter((lane) => lane.length);
    const used = data.tracks
      .filter((track) => track.clock === this.clock)
      .map(({ name, device, lanes }) => ({ name, device, source: spans, lanes: kept(lanes, isShown) }))
      .filter((track) => track.lanes.length);
    const own = used.flatMap((track) => track.lanes.flat()).filter((id) => isInView(spans.run[id]));
    const path = own.filter((id) => view.path.has(id)).sort((a, b) => a - b);
    this.rows = [
      { name: "critical path", source: spans, lanes: path.length ? [path] : [], isPath: true },
      { name: "runs", source: runs, lanes: this.clock === "wall" ? kept(data.runLanes, isInView) : [] },
    ]
      .filter((track) => track.lanes.length)
      .concat(this.clock === "wall" ? used : byDevice([...used, ...memoryTracks()]));

    this.first = Infinity;
    this.last = -Infinity;
    const cover = (source, index) => {
      this.first = Math.min(this.first, source.start[index]);
      this.last = Math.max(this.last, source.end[index], this.first + 0.001);
    };
    for (const id of own) cover(spans, id);
    if (this.clock === "wall") runs.start.forEach((_, run) => isInView(run) && cover(runs, run));
    if (own.some(isHung)) this.last += Math.max((this.last - this.first) / 6, 1); // room to see it
    this.node.hidden = !own.length;
    this.hovered = null;
    this.stack();
    this.show(this.first, this.last);
  }

  stack() {
    this.places = new Map(); // the middle of each span's lane
    this.height = AXIS;
    this.tracks = this.rows.filter((track) => track.isHeading || !this.folded.has(track.device));
    for (const track of this.tracks) {
      const count = track.lanes.length;
      track.isSqueezed = count > CROWDED && !this.expanded.has(track.name);
      const share = (LANE * CROWDED) / count;
      track.laneHeight = track.isSqueezed ? Math.floor(share) || share : LANE;
      track.top = this.height;
      const content = track.samples ? 2 * LANE : track.isHeading ? LANE : count * track.laneHeight;
      track.height = content + 2 * PADDING;
      this.height += track.height;
      if (track.source !== spans || track.isPath) continue;
      track.lanes.forEach((lane, number) => {
        for (const id of lane) this.places.set(id, track.top + PADDING + (number + 0.5) * track.laneHeight);
      });
    }
    this.canvas.parentNode.style.height = `${this.height}px`;
    this.redraw();
  }

  get width() {
    return this.scroller.clientWidth - GUTTER - MARGIN;
  }

  timeAt(x) {
    return this.from + ((x - GUTTER) / this.width) * (this.to - this.from);
  }

  show(from, to) {
    const length = Math.min(Math.max(to - from, 0.01), this.last - this.first);
    this.from = Math.max(this.first, Math.min(from, this.last - length));
    this.to = this.from + length;
    this.node.querySelector("h2 span").textContent = `${this.clock} clock · ${showTime(length)}`;
    this.redraw();
  }

  zoom(factor, about = (this.from + this.to) / 2) {
    factor = Math.max(factor, 0.01 / (this.to - this.from));
    this.show(about - (about - this.from) * factor, about + (this.to - about) * factor);
  }

  pan(pixels) {
    const shift = (pixels / this.width) * (this.to - this.from);
    this.show(this.from + shift, this.to + shift);
  }

  reveal(id) {
    const track = this.rows.find((row) => row.device && row.lanes.some((lane) => lane.includes(id)));
    if (this.folded.delete(track?.device)) this.stack();
    if (!this.places.has(id)) return;
    const room = Math.max(spans.end[id] - spans.start[id], (this.last - this.first) / 1e4);
    this.show(spans.start[id] - room, spans.end[id] + room);
    this.scroller.scrollTop = this.places.get(id) - this.scroller.clientHeight / 2;
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      if (!this.node.hidden) new Painter(this).paint();
    });
  }

  trackAt({ offsetY }) {
    const y = offsetY + this.scroller.scrollTop;
    return offsetY > AXIS && this.tracks.find((track) => y >= track.top && y < track.top + track.height);
  }

  /** The run or span under the pointer, or within three pixels of it. */
  itemAt(event) {
    const track = this.trackAt(event);
    if (!track?.source || event.offsetX < GUTTER) return null;
    const y = event.offsetY + this.scroller.scrollTop - track.top - PADDING;
    const lane = track.lanes[Math.floor(y / track.laneHeight)] ?? [];
    const { source } = track;
    const time = this.timeAt(event.offsetX);
    const hung = hungIn(lane, source);
    if (time > spans.end[hung]) return { source, index: hung };
    const next = bisect(0, lane.length, (at) => source.end[lane[at]] >= time);
    const distance = (index) => Math.max(source.start[index] - time, time - source.end[index]);
    const [index] = lane.slice(Math.max(0, next - 1), next + 1).sort((a, b) => distance(a) - distance(b));
    return distance(index) <= this.timeAt(event.offsetX + 3) - time ? { source, index } : null;
  }

  hover(event) {
    const [track, item] = [this.trackAt(event), this.itemAt(event)];
    const isOnName = event.offsetX < GUTTER;
    this.hovered = item;
    const canOpen = track?.isHeading || (isOnName && track?.lanes?.length > CROWDED);
    this.canvas.style.cursor = item || canOpen ? "pointer" : "";
    if (item) {
      showTip(event, item.source.title[item.index], facts(item.source, item.index));
    } else if (track?.samples && !isOnName) {
      const [{ samples }, time] = [track, this.timeAt(event.offsetX)];
      const latest = samples[bisect(0, samples.length, (at) => samples[at][1] > time) - 1];
      const bytes = (size) => `${size.toLocaleString("en")} bytes`;
      showTip(event, track.name, [["in use", bytes(latest?.[2] ?? 0)], ["peak", bytes(track.peak)]]);
    } else {
      $("tip").hidden = true;
    }
    this.redraw();
  }

  click(event) {
    const [track, item] = [this.trackAt(event), this.itemAt(event)];
    if (item) {
      const run = item.source === runs ? item.index : spans.run[item.index];
      if (run >= 0 && run !== view.run && runs.title.length > 1) showRun(run);
    } else if (track?.isHeading) {
      if (!this.folded.delete(track.device)) this.folded.add(track.device);
      this.stack();
    } else if (track && event.offsetX < GUTTER) {
      if (!this.expanded.delete(track.name)) this.expanded.add(track.name);
      this.stack();
    }
  }

  listen() {
    const { canvas, scroller } = this;
    const [zoomOut, zoomIn, fit] = this.node.querySelectorAll("button");
    zoomOut.onclick = () => this.zoom(2);
    zoomIn.onclick = () => this.zoom(0.5);
    fit.onclick = canvas.ondblclick = () => this.show(this.first, this.last);
    scroller.onscroll = () => this.redraw();
    new ResizeObserver(() => this.redraw()).observe(scroller);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());

    canvas.onwheel = (event) => {
      if (event.offsetX < GUTTER) return; // over the names, the wheel scrolls
      event.preventDefault();
      const { deltaX, deltaY, ctrlKey: isPinch } = event;
      if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) this.pan(deltaX || deltaY);
      else this.zoom(Math.exp(deltaY * (isPinch ? 0.004 : 0.002)), this.timeAt(event.offsetX));
      this.hover(event);
    };
    canvas.onkeydown = (event) => {
      if (event.ctrlKey || event.metaKey) return;
      const factor = { w: 0.7, "+": 0.7, s: 1 / 0.7, "-": 1 / 0.7 }[event.key];
      const pixels = { a: -80, ArrowLeft: -80, d: 80, ArrowRight: 80 }[event.key];
      if (factor) this.zoom(factor);
      if (pixels) this.pan(pixels);
    };

    let drag = null;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      drag = { x: event.clientX, y: event.clientY, distance: 0 };
    };
    canvas.onpointermove = (event) => {
      if (!drag) return this.hover(event);
      const [dx, dy] = [event.clientX - drag.x, event.clientY - drag.y];
      drag = { x: event.clientX, y: event.clientY, distance: drag.distance + Math.hypot(dx, dy) };
      scroller.scrollTop -= dy;
      this.pan(-dx);
      $("tip").hidden = true;
    };
    canvas.onpointerup = (event) => {
      if (event.button === 0 && drag?.distance < 4) this.click(event);
      drag = null;
    };
    canvas.onpointerleave = () => {
      drag = this.hovered = null;
      $("tip").hidden = true;
      this.redraw();
    };
  }
}

function memoryTracks() {
  return [...new Set(data.memory.map(([name]) => name))].map((name) => {
    const samples = data.memory.filter((sample) => sample[0] === name);
    const peak = samples.reduce((most, sample) => Math.max(most, sample[2]), 1);
    return { name, device: samples[0][3], samples, peak, lanes: [] };
  });
}

/** Each device's tracks together, under a heading if there are several devices. */
function byDevice(tracks) {
  const groups = new Map(data.devices.map((device) => [device, []]));
  for (const track of tracks) groups.get(track.device).push(track);
  const used = [...groups].filter(([, own]) => own.length);
  const heading = (device) => (groups.size > 1 ? [{ name: device, device, isHeading: true, lanes: [] }] : []);
  return used.flatMap(([device, own]) => [...heading(device), ...own]);
}

/** A collective that lacks a rank. The clock stands still meanwhile, so it is drawn on past the end. */
function isHung(id) {
  const isUnfinished = spans.kind[id] === "collective" && spans.outcome[id] === "unfinished";
  return isUnfinished && "absent" in spans.details[id];
}

const hungByLane = new WeakMap();

/** The lane's collective of that kind, if it has one. */
function hungIn(lane, source) {
  if (source === spans && !hungByLane.has(lane)) hungByLane.set(lane, lane.find(isHung));
  return hungByLane.get(lane);
}
