// A pad to draw a digit on, with a pointer or with the keyboard.

// As in MNIST: the digit fills 20 of 28 pixels, and its centre of mass is in the middle.
const DIGIT_SHARE = 20 / 28;
const PEN_SHARE = 2.4 / 28;
const SMALLEST_DIGIT = 0.15; // A dot is not blown up to fill the frame.
const KEY_STEP = 0.05;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Classes with no names are numbered too, so digits for names are not enough. */
export const readsDigits = ({ classes, input }) =>
  input.channels === 1 && classes.length === 10 && classes.every((name) => /^\d$/.test(name));

export class Pad {
  #canvas;
  #onStroke;
  #input = null;
  #strokes = []; // Each a list of [x, y], from 0 to 1.
  #penDown = false;
  #cursor = [0.3, 0.25];

  constructor(canvas, onStroke) {
    this.#canvas = canvas;
    this.#onStroke = onStroke;
    canvas.onpointerdown = (event) => {
      if (event.button !== 0 || !event.isPrimary) return;
      canvas.setPointerCapture(event.pointerId);
      this.#lower(this.#under(event));
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.#move(this.#under(event));
    };
    canvas.onlostpointercapture = canvas.onblur = () => this.#lift();
    canvas.onfocus = () => this.#paint();
    canvas.onkeydown = (event) => this.#press(event);
  }

  /** `input` is the model's decode rule. */
  suit(input) {
    this.#input = input;
    this.#paint();
  }

  clear() {
    this.#strokes = [];
    this.#penDown = false;
    this.#paint();
  }

  /** The drawing as a PNG of the model's size, framed as its training digits were. */
  toFile() {
    const { width, height } = this.#input;
    const context = new OffscreenCanvas(width, height).getContext("2d");
    const fitted = fit(this.#strokes);
    this.#draw(context, fitted, PEN_SHARE);
    const [x, y] = centreOfInk(context, this.#input.background);
    this.#draw(context, moved(fitted, ([u, v]) => [u + 0.5 - x, v + 0.5 - y]), PEN_SHARE);
    return context.canvas.convertToBlob();
  }

  #under({ clientX, clientY }) {
    const { left, top, width, height } = this.#canvas.getBoundingClientRect();
    return [(clientX - left) / width, (clientY - top) / height];
  }

  #press(event) {
    if (event.key in ARROWS) {
      this.#move(this.#cursor.map((at, axis) => at + KEY_STEP * ARROWS[event.key][axis]));
    } else if (event.key !== " ") {
      return;
    } else if (this.#penDown) {
      this.#lift();
    } else {
      this.#lower(this.#cursor);
    }
    event.preventDefault();
  }

  #lower(point) {
    this.#penDown = true;
    this.#strokes.push([]);
    this.#move(point);
  }

  #move(point) {
    this.#cursor = point.map((at) => Math.min(1, Math.max(0, at)));
    if (this.#penDown) this.#strokes.at(-1).push(this.#cursor);
    this.#paint();
  }

  #lift() {
    if (this.#penDown) this.#onStroke();
    this.#penDown = false;
    this.#paint();
  }

  #paint() {
    const context = this.#canvas.getContext("2d");
    this.#draw(context, this.#strokes, PEN_SHARE * DIGIT_SHARE);
    if (this.#canvas.matches(":focus-visible")) {
      trace(context, [[this.#cursor]], this.#penDown ? 0.05 : 0.03, "#748ffc");
    }
  }

  #draw(context, strokes, pen) {
    context.fillStyle = this.#input.background;
    context.fillRect(0, 0, context.canvas.width, context.canvas.height);
    trace(context, strokes, pen, this.#input.background === "black" ? "white" : "black");
  }
}

function trace(context, strokes, pen, colour) {
  const { width, height } = context.canvas;
  Object.assign(context, { lineCap: "round", lineJoin: "round", strokeStyle: colour });
  context.lineWidth = pen * Math.min(width, height);
  context.beginPath();
  for (const points of moved(strokes, ([x, y]) => [x * width, y * height])) {
    context.moveTo(points[0][0] + 0.01, points[0][1]); // A line of no length leaves no dot.
    for (const point of points) context.lineTo(...point);
  }
  context.stroke();
}

const moved = (strokes, move) => strokes.map((points) => points.map(move));

function fit(strokes) {
  const axes = [0, 1].map((axis) => strokes.flat().map((point) => point[axis]));
  const ranges = axes.map((values) => [Math.min(...values), Math.max(...values)]);
  const side = Math.max(SMALLEST_DIGIT, ...ranges.map(([low, high]) => high - low));
  const middle = ranges.map(([low, high]) => (low + high) / 2);
  const scale = (DIGIT_SHARE - PEN_SHARE) / side;
  return moved(strokes, (point) => point.map((at, axis) => 0.5 + scale * (at - middle[axis])));
}

function centreOfInk(context, background) {
  const { width, height, data } =
    context.getImageData(0, 0, context.canvas.width, context.canvas.height);
  let [mass, x, y] = [0, 0, 0];
  for (let pixel = 0; pixel < width * height; pixel++) {
    const ink = background === "black" ? data[4 * pixel] : 255 - data[4 * pixel];
    mass += ink;
    x += ink * ((pixel % width) + 0.5);
    y += ink * (Math.floor(pixel / width) + 0.5);
  }
  return [x / mass / width, y / mass / height];
}
