// The gate maps. They are plain elements and not a chart, so that the words and the gates' names stay in sight as they scroll.
const NOT_FINITE = 255;
const [COLUMN_WIDTH, STEP_LABELS] = [22, 5];

// The red, green, blue and opacity of each byte. That of a value which is not finite stays clear.
function palette(scale) {
  const context = html("canvas", { width: 256, height: 1 }).getContext("2d");
  context.fillStyle = context.createLinearGradient(0, 0, NOT_FINITE, 0);
  scale.forEach(([share, colour]) => context.fillStyle.addColorStop(share, colour));
  context.fillRect(0, 0, NOT_FINITE, 1);
  return new Uint32Array(context.getImageData(0, 0, 256, 1).data.buffer);
}

function gateMap({ name, title, bytes, low, high, units, width }, direction, columnName, readout) {
  const [levels, scale] = [Uint8Array.from(atob(bytes), (letter) => letter.charCodeAt(0)), low < 0 ? MINUS_TO_PLUS : SHUT_TO_OPEN];
  const [count, colours] = [levels.length / units.length, palette(scale)];

  function point({ offsetX, offsetY }) {
    // The offsets are those before the canvas is mirrored for right-to-left text.
    const within = (offset, size, cells) => Math.max(0, Math.min(cells - 1, Math.floor((offset / size) * cells)));
    const [column, row] = [within(offsetX, canvas.clientWidth, count), within(offsetY, canvas.clientHeight, units.length)];
    const level = levels[row * count + column];
    const value = level === NOT_FINITE ? "not finite" : (low + ((high - low) * level) / (NOT_FINITE - 1)).toFixed(2);
    replace(readout, `${name} of unit ${units[row]} at `, columnName(column), `: ${value}`);
  }

  const style = `height:${Math.min(96, 32 + 3 * units.length)}px`;
  const canvas = html("canvas", { width: count, height: units.length, style, role: "img", "aria-label": title, onpointermove: point, onpointerdown: point });
  const pixels = new Uint8ClampedArray(Uint32Array.from(levels, (level) => colours[level]).buffer);
  canvas.getContext("2d").putImageData(new ImageData(pixels, count), 0, 0);
  const key = html("i", { style: `background:linear-gradient(to right, ${scale.map(([, colour]) => colour).join()})` });
  const shown = units.length < width && html("span", {}, `${units.length} of ${width} units`);
  const caption = html("div", { dir: "ltr" }, html("b", {}, title), html("span", {}, Number(low.toPrecision(2)), key, Number(high.toPrecision(2))), shown);
  return [html("div", { class: "map-name", dir: direction }, caption), canvas];
}

function mapFigure({ maps, tokens, direction, start, bin, columns }) {
  const stepOf = (column) => (start + column * bin).toLocaleString("en");
  const names = range(columns).map((column) => (tokens ? visible(tokens[column]) + (bin > 1 ? "…" : "") : stepOf(column)));
  const columnName = (column) => [`step ${stepOf(column)}`, tokens && [", ", html("bdi", {}, names[column])]];
  const [labels, readout] = [html("div", { class: "map-labels" }), html("p", { class: "muted readout" }, "Point at a map to read a value.")];
  const sheet = html("div", {}, labels, maps.map((map) => gateMap(map, direction, columnName, readout)));
  const frame = html("div", { class: "maps", dir: direction, tabindex: 0, role: "group", "aria-label": "Gate maps" }, sheet);

  // Labels lie flat where each fits over its columns, and stand on end where not.
  function fitLabels() {
    labels.classList.remove("turned");
    labels.classList.toggle("turned", [...labels.children].some((label) => label.firstChild.offsetWidth + 8 > label.offsetWidth));
  }

  function show(view) {
    const span = view === "each" ? 1 : Math.ceil(columns / STEP_LABELS);
    const firsts = range(Math.floor(columns / span)).map((index) => index * span);
    const label = (column) => html("div", { style: `width:${(100 * span) / columns}%` }, html("bdi", {}, view === "each" ? names[column] : stepOf(column)));
    frame.dataset.view = view;
    sheet.style.minWidth = view === "each" ? `${COLUMN_WIDTH * columns}px` : "";
    replace(labels, firsts.map(label));
    queueMicrotask(fitLabels);
  }

  const first = tokens || columns <= 3 * STEP_LABELS ? "each" : "whole";
  show(first);
  new ResizeObserver(() => requestAnimationFrame(fitLabels)).observe(frame);
  const views = choices({ each: tokens ? "Token by token" : "Zoomed in", whole: "Whole sequence" }, first, show);
  const column = bin > 1 ? `the mean of ${bin} steps, named by the first; choose fewer steps to see each` : "a step";
  const some = maps.some(({ units, width }) => units.length < width) ? " The units that vary most are shown." : "";
  return figure("Gates and states", `A row is a unit and a column is ${column}. A dark gate is open.${some}`, views, readout, frame);
}
