// Wording figures, and shortening names. Names only ever reach the document as text nodes.

const $ = (id) => document.getElementById(id);

function element(tag, children = [], className = "") {
  const node = Object.assign(document.createElement(tag), { className });
  for (const child of [children].flat()) node.append(child);
  return node;
}

function showTime(us, digits = 4) {
  const [size, unit] = us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${Number((us / size).toPrecision(digits))} ${unit}`;
}

const showCount = (count) => count.toLocaleString("en");

/** The summary is ASCII, for terminals. */
const withMicro = (text) => text.replace(/(?<=\d) us\b/g, " µs");

const segmenter = Intl.Segmenter && new Intl.Segmenter();

/** What a reader takes for single characters. A cut inside a joined emoji would leave other emoji. */
function symbolsOf(text) {
  const isPlain = !segmenter || /^[ -~]*$/.test(text);
  return isPlain ? [...text] : Array.from(segmenter.segment(text), ({ segment }) => segment);
}

/** `count` of the symbols. Names often differ only at the end, so `endShare` of them are from there. */
function cut(symbols, count, endShare) {
  const tail = Math.floor(count * endShare);
  return `${symbols.slice(0, count - tail).join("")}…${symbols.slice(symbols.length - tail).join("")}`;
}

function shorten(text, most) {
  const symbols = text.length > most ? symbolsOf(text) : [];
  return symbols.length > most ? cut(symbols, most - 1, 1 / 3) : text;
}

/** How many symbols a cell or a line of the tooltip may have, so that its neighbours stay in view. */
const roomInWindow = () => Math.floor(clamp(innerWidth / 10, 30, 160));

const FONT = "11px system-ui, sans-serif";
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });
const widthOf = (text) => ruler.measureText(text).width;
const measured = new Map();

/** As much of a text as fits in `room` pixels of the canvas, or nothing if that is too little to read. */
function fitted(text, room, endShare) {
  if (!measured.has(text)) measured.set(text, { width: widthOf(text) });
  const known = measured.get(text);
  if (known.width <= room) return text;
  const symbols = (known.symbols ??= symbolsOf(text));
  const attempt = (count) => cut(symbols, count, endShare ?? (count < 16 ? 0 : 1 / 3));
  const most = Math.min(symbols.length, Math.ceil(room / 3));
  const count = bisect(1, most, (count) => widthOf(attempt(count)) > room) - 1;
  return count < 3 ? "" : attempt(count);
}
