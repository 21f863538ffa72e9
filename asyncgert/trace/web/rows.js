// Which rows a timeline has. A row's `role` is "path", "track", "memory" or "heading". Its `lanes` list its
// items, so that those of one lane follow each other in time.

class Row {
  constructor(role, name, device, lanes = []) {
    Object.assign(this, { role, name, device, lanes });
    this.key = JSON.stringify([role, name, device]); // rows are made anew for each run that is shown
    this.label = role === "heading" ? name : labelOf(name);
  }

  /** In order of start, whatever their lanes. */
  get items() {
    return (this.sorted ??= this.lanes.flat().sort((a, b) => a - b));
  }

  /** What must be seen and be easy to point at, however thin. Trouble is last, so it is drawn on top. */
  get standouts() {
    if (this.standoutsOf !== view.matches) {
      const matches = view.matches ? this.items.filter((item) => view.matches.has(item)) : [];
      this.standoutsOf = view.matches;
      this.knownStandouts = matches.filter((item) => !isTrouble(item)).concat(this.items.filter(isTrouble));
    }
    return this.knownStandouts;
  }
}

/** Under a device's heading, a track need not say whose it is. */
function labelOf(name) {
  return data.devices.length > 1 ? name.replace(/ \((device \d+|(job \d+, )?rank \d+)\)$/, "") : name;
}

/** The rows for what is in view. One run comes with the spans of other runs that it waited for. */
function chooseRows(clock) {
  const awaited = new Set(view.run < 0 ? [] : items.blockedBy.filter((_, span) => isInView(span)));
  const isShown = (item) => isInView(item) || awaited.has(item);
  const rows = [];
  for (const track of tracks.filter((track) => track.clock === clock)) {
    const lanes = track.lanes.map((lane) => lane.filter(isShown)).filter((lane) => lane.length);
    if (lanes.length) rows.push(Object.assign(new Row("track", track.name, track.device, lanes), { track }));
  }
  const path = [...view.path].filter((span) => items.track[span].clock === clock).sort((a, b) => a - b);
  const pathRows = path.length ? [new Row("path", "critical path", undefined, inLanes(path))] : [];
  return pathRows.concat(clock === "wall" ? rows : byDevice(rows.concat(memoryRows())));
}

/** A path's spans overlap only where a flow's reader runs beside its producer. */
function inLanes(path) {
  const lanes = [];
  for (const span of path) {
    const free = lanes.find((lane) => items.end[lane.at(-1)] <= items.start[span] + 1);
    if (free) free.push(span);
    else lanes.push([span]);
  }
  return lanes;
}

/** Each device's rows together, under a heading if there are several devices. */
function byDevice(rows) {
  const groups = new Map(data.devices.map((device) => [device, []]));
  for (const row of rows) groups.get(row.device).push(row);
  const heading = (device) => (groups.size > 1 ? [new Row("heading", device, device)] : []);
  return [...groups].flatMap(([device, own]) => (own.length ? heading(device).concat(own) : []));
}
