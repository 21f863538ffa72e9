// A device's memory row.
//
// The virtual clock stands still while the host enqueues. So a program that allocates, launches and frees on
// a stream has given all back at that same *moment*, before its work has begun. Such a moment's peak is drawn
// paler, until the next moment, since that memory is what the queued work runs in.

let knownMemoryRows;

function memoryRows() {
  if (knownMemoryRows) return knownMemoryRows;
  const rows = new Map();
  for (const [name, time, inUse, device] of data.memory) {
    const key = `${name}\n${device}`;
    if (!rows.has(key))
      rows.set(key, Object.assign(new Row("memory", name, device), { moments: [], peak: 0 }));
    const row = rows.get(key);
    const before = row.moments.at(-1);
    if (before?.time !== time) row.moments.push({ time, inUse: before?.inUse ?? 0, peak: 0 });
    const moment = row.moments.at(-1);
    if (inUse > moment.inUse) moment.peak = Math.max(moment.peak, inUse);
    moment.inUse = inUse;
    row.peak = Math.max(row.peak, inUse);
  }
  return (knownMemoryRows = [...rows.values()]);
}

/** The place of the latest moment by then; -1 if there is none yet. */
const momentAt = ({ moments }, time) => bisect(0, moments.length, (at) => moments[at].time > time) - 1;

function memoryFacts(row, at) {
  const { time, inUse = 0, peak = 0 } = row.moments[at] ?? {};
  const bytes = (size) => `${showCount(size)} bytes`;
  return [
    ["in use", bytes(inUse)],
    ["since", at >= 0 && showTime(time, 7)],
    ["for queued work", peak > inUse && `up to ${bytes(peak)}, which the host has already freed`],
    ["peak of the trace", bytes(row.peak)],
  ];
}

function showBytes(size) {
  const power = clamp(Math.floor(Math.log2(size) / 10), 0, 4);
  return `${Number((size / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function paintMemory(pen, panel, row) {
  const { moments } = row;
  const [floor, scale] = [row.top + row.height - PADDING, (row.height - 2 * PADDING) / (row.peak || 1)];
  const xOf = (at) => Math.floor(clamp(panel.xAt(moments[at]?.time ?? Infinity), gutter, panel.right));
  const fill = (color, left, width, size) => pen.box(color, left, floor, width, -Math.ceil(size * scale));
  for (let at = Math.max(0, momentAt(row, panel.from)); moments[at]?.time <= panel.to;) {
    const left = xOf(at);
    let most = 0; // of the moments that share a pixel
    do most = Math.max(most, moments[at].peak, moments[at++].inUse);
    while (at < moments.length && xOf(at) === left);
    const [width, { inUse, peak }] = [Math.max(1, xOf(at) - left), moments[at - 1]];
    fill(pen.colors.queued, left, width, peak);
    fill(pen.colors.queued, left, 1, most);
    fill(pen.colors.memory, left, width, inUse);
  }
}
