// A part has its wires, boxes [x, y, label] and circles [x, y, label]. "_{...}" is a subscript.
const DIAGRAMS = {
  lstm: {
    labels: [[34, 50, "c_{t−1}"], [612, 50, "c_{t}"], [34, 290, "h_{t−1}"], [612, 290, "h_{t}"], [110, 348, "x_{t}"],
      [140, 150, "f"], [240, 172, "i"], [372, 172, "g"], [420, 168, "o"]],
    wires: ["M66 290H440V252", "M110 330V290", "M160 290V252", "M255 290V252", "M350 290V252"],
    parts: {
      forget: {
        gate: true,
        equation: "f = σ(W_{f} x_{t} + U_{f} h_{t−1} + b_{f})",
        wires: ["M160 204V72"],
        boxes: [[160, 228, "σ"]],
      },
      input: {
        gate: true,
        equation: "i = σ(W_{i} x_{t} + U_{i} h_{t−1} + b_{i})",
        wires: ["M255 204V135H328"],
        boxes: [[255, 228, "σ"]],
      },
      candidate: {
        equation: "g = tanh(W_{g} x_{t} + U_{g} h_{t−1} + b_{g})",
        wires: ["M350 204V157"],
        boxes: [[350, 228, "tanh"]],
      },
      output: {
        gate: true,
        equation: "o = σ(W_{o} x_{t} + U_{o} h_{t−1} + b_{o})",
        wires: ["M440 204V185H503"],
        boxes: [[440, 228, "σ"]],
      },
      memory: {
        equation: "c_{t} = f ⊙ c_{t−1} + i ⊙ g",
        wires: ["M66 50H138", "M180 50H328", "M370 50H592", "M350 115V72"],
        circles: [[160, 50, "×"], [350, 50, "+"], [350, 135, "×"]],
      },
      hidden: {
        equation: "h_{t} = o ⊙ tanh(c_{t})",
        wires: ["M525 50V86", "M525 134V163", "M525 205V290H592"],
        boxes: [[525, 110, "tanh"]],
        circles: [[525, 185, "×"]],
      },
    },
  },
  gru: {
    labels: [[34, 50, "h_{t−1}"], [612, 50, "h_{t}"], [110, 348, "x_{t}"], [200, 178, "r"], [305, 112, "z"], [540, 180, "n"]],
    wires: ["M110 330V315H520V252", "M110 50V282H165V252", "M165 282H295V252", "M195 315V252", "M325 315V252"],
    parts: {
      reset: {
        gate: true,
        equation: "r = σ(W_{r} x_{t} + U_{r} h_{t−1} + b_{r})",
        wires: ["M180 204V195H215V165", "M110 143H193"],
        boxes: [[180, 228, "σ"]],
        circles: [[215, 143, "×"]],
      },
      update: {
        gate: true,
        equation: "z = σ(W_{z} x_{t} + U_{z} h_{t−1} + b_{z})",
        wires: ["M325 204V72", "M325 120H398", "M440 120H498"],
        boxes: [[310, 228, "σ"]],
        circles: [[420, 120, "1−"]],
      },
      candidate: {
        equation: "n = tanh(W_{n} x_{t} + b_{n} + r ⊙ (U_{n} h_{t−1} + d_{n}))",
        wires: ["M235 143H270V170H420V228H485", "M520 204V142"],
        boxes: [[520, 228, "tanh"]],
      },
      hidden: {
        equation: "h_{t} = z ⊙ h_{t−1} + (1 − z) ⊙ n",
        wires: ["M66 50H303", "M345 50H498", "M540 50H592", "M520 100V72"],
        circles: [[325, 50, "×"], [520, 50, "+"], [520, 120, "×"]],
      },
    },
  },
};

const withSubscripts = (text, subscript) =>
  text.split(/_\{(.*?)\}/).map((piece, index) => (index % 2 ? subscript(piece) : piece));
const formula = (tag, text) => html(tag, { class: "formula", dir: "ltr" }, withSubscripts(text, (piece) => html("sub", {}, piece)));
const wire = (d) => svg("path", { class: "wire", d, "marker-end": "url(#arrow)" });

function caption([x, y, text]) {
  const pieces = withSubscripts(text, (piece) => svg("tspan", { dy: 6, "font-size": 13 }, piece));
  return svg("text", { x, y, class: "formula" }, pieces);
}

function drawnPart({ gate, wires, boxes = [], circles = [] }, name, label, choose) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    choose();
  };
  return svg(
    "g",
    { class: gate ? "part gate" : "part", "data-part": name, role: "button", tabindex: 0, "aria-label": label, onclick: choose, onkeydown },
    wires.map(wire),
    boxes.map(([x, y]) => svg("rect", { class: "shape", x: x - 33, y: y - 23, width: 66, height: 46, rx: 9 })),
    circles.map(([cx, cy]) => svg("circle", { class: "shape operation", cx, cy, r: 20 })),
    [...boxes, ...circles].map(caption),
  );
}

function anatomy(diagram, words, settings) {
  const names = Object.keys(diagram.parts);
  const role = html("div", { id: "role", "aria-live": "polite" });
  const equations = names.map((name) => formula("p", diagram.parts[name].equation));
  const parts = names.map((name) => drawnPart(diagram.parts[name], name, words[name][0], () => choose(name)));

  function choose(chosen) {
    settings.part = chosen;
    replace(role, html("h3", {}, words[chosen][0]), html("p", {}, words[chosen][1]));
    names.forEach((name, index) => {
      parts[index].setAttribute("aria-pressed", name === chosen);
      equations[index].classList.toggle("chosen", name === chosen);
    });
  }

  choose(names.includes(settings.part) ? settings.part : names[0]);
  const head = { id: "arrow", viewBox: "0 0 10 10", refX: 9, refY: 5, markerUnits: "userSpaceOnUse", markerWidth: 11, markerHeight: 11, orient: "auto" };
  const picture = svg(
    "svg",
    { class: "diagram", viewBox: "0 0 640 368" },
    svg("marker", head, svg("path", { d: "M0 0L10 5L0 10z", fill: "#6b7589" })),
    svg("rect", { x: 84, y: 12, width: 486, height: 314, rx: 20, fill: "#f5f6f9" }),
    diagram.wires.map(wire),
    diagram.labels.map(caption),
    parts,
  );
  return [picture, html("div", {}, role, equations)];
}

function cellSection(words, settings) {
  const shown = html("div", { class: "anatomy" });

  function show(cell) {
    settings.cell = cell;
    replace(shown, anatomy(DIAGRAMS[cell], words[cell], settings));
  }

  show(settings.cell);
  return html(
    "section",
    { id: "cells" },
    html("h2", {}, words.title),
    html("p", {}, words.introduction),
    html("div", { class: "controls" }, choices({ lstm: "LSTM", gru: "GRU" }, settings.cell, show)),
    shown,
    muted(words.legend),
  );
}
