// A cleared canvas for one frame, with the colours of page.css and a few shapes.

const COLORS = "card band line text faint ink run wait critical failed focus memory queued work".split(" ");

class Pen {
  constructor({ canvas, scroller }) {
    this.width = scroller.clientWidth;
    this.height = scroller.clientHeight;
    this.scroll = scroller.scrollTop;
    canvas.style.height = `${this.height}px`;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    this.context = Object.assign(canvas.getContext("2d"), { font: FONT, textBaseline: "middle" });
    this.context.scale(devicePixelRatio, devicePixelRatio);

    const style = getComputedStyle(canvas);
    this.colors = Object.fromEntries(
      COLORS.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]),
    );
    this.palette = this.colors.work.split(" ");
    this.hatching = this.hatch();
  }

  set opacity(value) {
    this.context.globalAlpha = value;
  }

  box(color, x, y, width, height) {
    this.context.fillStyle = color;
    this.context.fillRect(x, y, width, height);
  }

  roundBox(color, x, y, width, height) {
    const { context } = this;
    if (width <= 6 || height <= 6) return this.box(color, x, y, width, height);
    context.beginPath();
    context.roundRect(x, y, width, height, 2.5);
    context.fillStyle = color;
    context.fill();
  }

  outline(color, thickness, x, y, width, height, dashes = []) {
    const { context } = this;
    Object.assign(context, { strokeStyle: color, lineWidth: thickness }).setLineDash(dashes);
    context.strokeRect(x, y, width, height);
    context.setLineDash([]);
  }

  polygon(color, ...corners) {
    const { context } = this;
    context.beginPath();
    for (const [x, y] of corners) context.lineTo(x, y);
    context.fillStyle = color;
    context.fill();
  }

  arrow(color, x0, y0, x1, y1) {
    const { context } = this;
    Object.assign(context, { strokeStyle: color, lineWidth: 1.25 }).beginPath();
    context.moveTo(x0, y0);
    context.bezierCurveTo(x0 + 18, y0, x1 - 24, y1, x1 - 4, y1);
    context.stroke();
    this.box(color, x0 - 1.5, y0 - 1.5, 3, 3);
    this.polygon(color, [x1, y1], [x1 - 6, y1 - 3.5], [x1 - 6, y1 + 3.5]);
  }

  text(color, text, x, y) {
    this.context.fillStyle = color;
    this.context.fillText(text, x, y);
  }

  hatch() {
    const tile = Object.assign(document.createElement("canvas"), { width: 5, height: 5 });
    const context = Object.assign(tile.getContext("2d"), { fillStyle: this.colors.wait, globalAlpha: 0.16 });
    context.fillRect(0, 0, 5, 5);
    context.globalAlpha = 0.45;
    for (let step = 0; step < 5; step++) context.fillRect(step, 4 - step, 1, 1);
    return this.context.createPattern(tile, "repeat");
  }
}
