"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#1f63c6", "#e07b1a", "#12946a", "#c23b7a", "#7a56c9", "#5b6578"];
const MINUS_TO_PLUS = [[0, "#1f63c6"], [0.5, "#f7f7f7"], [1, "#d9541e"]];
const SHUT_TO_OPEN = [[0, "#f7f9f9"], [0.5, "#6cc0a5"], [1, "#084c41"]];

// Strings become text nodes, so nothing in the data is ever read as markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const muted = (...children) => html("p", { class: "muted" }, children);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const percent = (share) => `${Math.round(100 * share)}%`;

// Plotly reads a few HTML tags in its labels.
const literal = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function axis(title, options = {}) {
  const label = { text: title, standoff: 8, font: { color: "#5b6578" } };
  return { title: label, gridcolor: "#eceff4", zeroline: false, automargin: true, fixedrange: true, ...options };
}

// From `low` to `high`, with each tick written in full: Plotly's own label 0.2, 2 and 20 all as "2".
function logAxis(title, low, high) {
  const ends = [low, high].map(Math.log10);
  const [first, decades] = [Math.floor(ends[0]), ends[1] - ends[0]];
  const powers = range(Math.ceil(ends[1]) - first + 1).map((index) => first + index).filter((power) => power % Math.ceil(decades / 8) === 0);
  const tickvals = powers.flatMap((power) => (decades < 3 ? [1, 2, 5] : [1]).map((digit) => Number(`${digit}e${power}`)));
  const isPlain = ends.every((end) => Math.abs(end) < 5);
  const written = (value) => value.toExponential(0).replace(/(\d)e\+?(.*)/, "$1 × 10<sup>$2</sup>").replace("1 × ", "").replace("-", "−");
  const ticktext = tickvals.map((value) => (isPlain || value === 1 ? value.toLocaleString("en", { maximumSignificantDigits: 1 }) : written(value)));
  return axis(title, { type: "log", range: ends, tickvals, ticktext });
}

function draw(node, traces, layout) {
  const shared = {
    height: 300,
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#1d2433" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    colorway: COLOURS,
  };
  node.classList.add("chart");
  node.style.height = `${layout.height ?? shared.height}px`;
  return Plotly.react(node, traces, { ...shared, ...layout }, { responsive: true, displayModeBar: false });
}

// Drawn once it stands in the page, where its width is known.
function chart(traces, layout) {
  const node = html("div");
  queueMicrotask(() => draw(node, traces, layout));
  return node;
}

// Entries are [name, the style of its swatch]. Unlike Plotly's, this legend wraps and follows the page's direction.
const legend = (entries) => html("div", { class: "legend" }, entries.map(([name, style]) => html("span", {}, html("i", { style }), name)));
const lineSwatch = ({ color, dash }) => `border-top:3px ${dash ? "dotted" : "solid"} ${color}`;

function replace(parent, ...children) {
  parent.querySelectorAll(".chart").forEach(Plotly.purge);
  parent.replaceChildren();
  filled(parent, {}, children);
}

// Buttons of which one is pressed. `labels` maps each value to its label.
function choices(labels, chosen, onChoice) {
  const buttons = Object.entries(labels).map(([value, label]) => {
    const choose = () => {
      buttons.forEach((other) => other.setAttribute("aria-pressed", other === button));
      onChoice(value);
    };
    const button = html("button", { "aria-pressed": value === String(chosen), value, onclick: choose }, label);
    return button;
  });
  return html("div", { class: "choices", role: "group" }, buttons);
}
