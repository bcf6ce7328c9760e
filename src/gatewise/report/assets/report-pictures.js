const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), children);
const columns = (...children) => html("div", { class: "columns" }, children);
const figure = (title, note, ...children) => html("figure", {}, html("h3", {}, title), note && muted(note), children);
const visible = (token) => token.replaceAll("\n", "↵").replace(/^ $/, "␣");
// Places and not names, because a label may repeat or look like a number or a date.
const labelled = (labels) => ({ tickvals: range(labels.length), ticktext: labels.map((label) => literal(visible(label))), showgrid: false, ticks: "" });

const hasExample = (number) => DATA.examples.some((example) => example.number === number);
const exampleLink = (number) => hasExample(number) && muted(html("button", { class: "link", onclick: () => openExample(number) }, `See the gates of example ${number}`));

// A cell is [text, direction]. With `examples`, each row opens the one that its first cell names.
function table(headings, rows, examples) {
  const cell = ([text, dir = "ltr"]) => html("td", { dir, class: text.length > 30 ? "text" : "" }, text);
  const line = (row, index) => {
    const number = examples?.[index];
    if (!hasExample(number)) return html("tr", {}, examples && cell([String(number)]), row.map(cell));
    // The button lets a keyboard click the row.
    const button = html("button", { class: "link", "aria-label": `See the gates of example ${number}` }, number);
    return html("tr", { class: "opens", onclick: () => openExample(number) }, html("td", {}, button), row.map(cell));
  };
  const head = html("tr", {}, [...(examples ? ["No."] : []), ...headings].map((heading) => html("th", {}, heading)));
  return html("div", { class: "scroll" }, html("table", {}, head, rows.map(line)));
}

// A chart that scrolls sideways sooner than squeeze its labels, starting from the side where its text does.
function wideChart(traces, layout, width, direction) {
  const node = chart(traces, layout);
  node.style.minWidth = `${width}px`;
  return html("div", { class: "scroll", dir: direction }, node);
}

// Times are numbers, ISO dates, or other texts such as "2024-W07" and "13:30:00".
function timeAxis(times, name = "step") {
  if (typeof times[0] === "number") return axis(literal(name), { tickformat: ".12~r" });
  if (/^\d{4}-\d\d-\d\d/.test(times[0])) return axis(/[+-]\d\d:\d\d$/.test(times[0]) ? "UTC" : "", { type: "date", nticks: 6, tickangle: 0 });
  return axis(literal(name), { type: "category", categoryarray: times, nticks: 5 });
}

const areaSwatch = (colour) => `height:12px;background:${colour}`;
const BAND_COLOURS = ["#dce8f8", "#a3c2ec"];

const PICTURES = {
  table: ({ headings, rows, examples }) => rows.length > 0 && table(headings, rows, examples),

  confusion({ labels, counts }) {
    const shares = counts.map((row) => row.map((count) => count / Math.max(1, row.reduce((a, b) => a + b))));
    const map = {
      type: "heatmap",
      z: shares,
      text: counts.map((row) => row.map((count) => (count ? String(count) : ""))),
      texttemplate: "%{text}",
      hovertemplate: "%{x} for %{y}: %{z:.0%}<extra></extra>",
      zmin: 0,
      zmax: 1,
      colorscale: [[0, "#f5f8fd"], [1, "#1f63c6"]],
      showscale: false,
      xgap: 2,
      ygap: 2,
    };
    const yaxis = axis("actual", { ...labelled(labels), autorange: "reversed" });
    return wideChart([map], { height: 220 + 18 * labels.length, xaxis: axis("predicted", labelled(labels)), yaxis }, 100 + 26 * labels.length, "ltr");
  },

  outcomes({ names, counts }) {
    const colours = ["#a3c2ec", COLOURS[1], COLOURS[3]];
    const bars = Object.entries(counts).map(([name, x], index) => ({ type: "bar", orientation: "h", x, name, marker: { color: colours[index] } }));
    const yaxis = axis("", { ...labelled(names), autorange: "reversed" });
    const swatches = bars.map(({ name, marker }) => [name, areaSwatch(marker.color)]);
    return [legend(swatches), chart(bars, { height: 70 + 20 * names.length, barmode: "stack", showlegend: false, hovermode: "y unified", xaxis: axis("count"), yaxis })];
  },

  writing({ frameSeconds, loudness, seconds, chances, tokens, examples }) {
    const sound = { dx: frameSeconds, y: loudness, mode: "none", fill: "tozeroy", fillcolor: "#e1e5ec", hoverinfo: "skip" };
    const text = tokens.map((token) => literal(visible(token)));
    const written = { x: seconds, y: chances, text, name: "", mode: "markers+text", textposition: "top center", cliponaxis: false, marker: { color: COLOURS[0], size: 8 } };
    const layout = { height: 220, showlegend: false, xaxis: axis("seconds"), yaxis: axis("probability", { range: [0, 1.15], tickformat: ".0%" }) };
    return [wideChart([sound, written], layout, 14 * tokens.join("").length, "ltr"), exampleLink(examples[0])];
  },

  tagged({ sentences, examples }) {
    const word = (text, tag, truth) =>
      html("span", tag === truth ? {} : { class: "wrong" }, html("bdi", {}, text), html("small", {}, tag === truth ? tag : [html("s", {}, tag), ` ${truth}`]));
    return sentences.map(({ tokens, direction, predicted, actual }, index) => [
      html("div", { class: "tagged", dir: direction }, tokens.map((text, step) => word(text, predicted[step], actual[step]))),
      exampleLink(examples[index]),
    ]);
  },

  scatter({ actual, predicted }) {
    const ends = [Math.min(...actual), Math.max(...actual)];
    const diagonal = { x: ends, y: ends, mode: "lines", line: { color: "#9aa3b3", dash: "dot" }, hoverinfo: "skip" };
    const points = { x: actual, y: predicted, name: "", mode: "markers", marker: { color: COLOURS[0], size: 5, opacity: 0.5 } };
    return chart([diagonal, points], { showlegend: false, xaxis: axis("actual"), yaxis: axis("predicted") });
  },

  // Bands are [name, lower, upper], the widest first. They and the baseline cover the steps of the prediction.
  series({ name, times, timeName, actual, predicted, bands = [], baseline, examples }) {
    const x = times.slice(-predicted.length);
    const mode = predicted.length > 1 ? "lines" : "markers";
    const lines = [
      { x: times, y: actual, name: "actual", mode: "lines", line: { color: "#1d2433", width: 1.5 } },
      { x, y: predicted, name: bands.length ? "forecast" : "predicted", mode, line: { color: COLOURS[0], width: 2 } },
      ...(baseline ? [{ x, y: baseline.values, name: baseline.name, mode, line: { color: COLOURS[1], width: 2, dash: "dot" } }] : []),
    ];
    const fan = bands.flatMap(([name, lower, upper], index) => {
      const [edge, color] = [{ name, mode: "lines", line: { width: 0 } }, BAND_COLOURS[index]];
      if (x.length === 1) return { ...edge, x: [x[0], x[0]], y: [lower[0], upper[0]], line: { width: 12, color } };
      return [{ ...edge, x, y: lower }, { ...edge, x, y: upper, fill: "tonexty", fillcolor: color }];
    });
    const swatches = [...lines.map(({ name, line }) => [name, lineSwatch(line)]), ...bands.map(([name], index) => [name, areaSwatch(BAND_COLOURS[index])])];
    return [legend(swatches), chart([...fan, ...lines], { height: 250, showlegend: false, hovermode: "x unified", xaxis: timeAxis(times, timeName), yaxis: axis(literal(name)) }), exampleLink(examples[0])];
  },

  // The values are numbers of `levels`. Each run of one label is a bar in that label's row.
  timeline({ times, actual, predicted, levels, examples }) {
    const bars = (name, values, color, shift) => {
      const starts = range(values.length).filter((step) => values[step] !== values[step - 1]);
      const x = starts.flatMap((start, index) => [times[0] + start, times[0] + (starts[index + 1] ?? values.length), null]);
      const y = starts.flatMap((start) => [values[start] + shift, values[start] + shift, null]);
      return { x, y, name, mode: "lines", line: { color, width: 9 }, hovertemplate: "step %{x}" };
    };
    const lines = [bars("actual", actual, "#1d2433", 0.18), bars("predicted", predicted, COLOURS[1], -0.18)];
    const yaxis = axis("", { ...labelled(levels), range: [-0.5, levels.length - 0.5], showgrid: true });
    const layout = { height: 70 + 36 * levels.length, showlegend: false, xaxis: { ...timeAxis(times), fixedrange: false }, yaxis };
    return [legend(lines.map(({ name, line }) => [name, areaSwatch(line.color)])), chart(lines, layout), exampleLink(examples[0])];
  },

  alignment({ tokens, direction, outputs, weights }) {
    const map = { type: "heatmap", z: weights, zmin: 0, zmax: 1, colorscale: SHUT_TO_OPEN, showscale: false, hovertemplate: "%{y} looks at %{x}: %{z:.0%}<extra></extra>" };
    const isReversed = direction === "rtl";
    const xaxis = axis("source", { ...labelled(tokens), autorange: isReversed ? "reversed" : true });
    const yaxis = axis("target", { ...labelled(outputs), autorange: "reversed", side: isReversed ? "right" : "left" });
    return wideChart([map], { height: 110 + 17 * outputs.length, xaxis, yaxis }, 110 + 16 * tokens.length, direction);
  },
};

function picture(data) {
  const node = figure(data.title, data.note, PICTURES[data.kind](data));
  node.dataset.kind = data.kind;
  node.classList.toggle("wide", ["tagged", "timeline"].includes(data.kind) || data.labels?.length > 12);
  return node;
}
