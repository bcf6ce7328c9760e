const withValues = (template, values) => template.replace(/\{(\w+)\}/g, (_, name) => values[name]);

function powerOfTen(value) {
  if (value >= 0.01 && value < 1000) return html("b", { dir: "ltr" }, value.toPrecision(3));
  const [digits, exponent] = value.toExponential(1).split("e");
  return html("b", { dir: "ltr" }, `${digits} × 10`, html("sup", {}, exponent.replace("+", "").replace("-", "−")));
}

// Each word holds below its bound.
const FATES = [[1e-3, "vanishes"], [0.5, "fades"], [2, "arrives"], [100, "grows"], [Infinity, "explodes"]];
const CELL_LINES = {
  rnn: { color: COLOURS[1] },
  lstm1997: { color: COLOURS[0] },
  lstm: { color: COLOURS[2] },
  gru: { color: COLOURS[3], dash: "dot" },
};

function gradientSection(words, { scales, curves, units, forgetBias }, settings) {
  const slider = html("input", { id: "scale", type: "range", min: 0, max: scales.length - 1, value: settings.scale, oninput: update });
  const [shownScale, plot, readings, note] = [
    html("output"),
    html("div", { id: "gradient-chart" }),
    html("div", { class: "readings" }),
    muted(),
  ];

  function reading([cell, curve]) {
    const last = curve.at(-1);
    const [, fate] = FATES.find(([bound]) => last < bound);
    const name = html("p", {}, words.cells[cell]);
    return html("div", { class: "reading", style: `border-color:${CELL_LINES[cell].color}` }, name, powerOfTen(last), muted(words[fate]));
  }

  function update() {
    settings.scale = slider.valueAsNumber;
    const chosen = Object.entries(curves[settings.path]).map(([cell, byScale]) => [cell, byScale[slider.value]]);
    shownScale.textContent = `${scales[slider.value]} ×`;
    slider.setAttribute("aria-valuetext", scales[slider.value]);
    note.textContent = withValues(words.notes[settings.path], { units, forgetBias });
    replace(readings, chosen.map(reading));
    const lines = chosen.map(([cell, y]) => ({
      y,
      name: words.cells[cell],
      mode: "lines",
      line: { ...CELL_LINES[cell], width: 3 },
      hovertemplate: "%{y:.2e}",
    }));
    const yaxis = logAxis(words.size, 3e-13, 3e12);
    draw(plot, lines, { height: 340, showlegend: false, xaxis: axis(words.distance), yaxis });
  }

  function choosePath(chosen) {
    settings.path = chosen;
    update();
  }

  queueMicrotask(update);
  shownScale.dir = "ltr";
  return html(
    "section",
    { id: "gradients" },
    html("h2", {}, words.title),
    html("p", {}, words.introduction),
    html(
      "div",
      { class: "controls" },
      html("label", { class: "slider" }, words.scale, slider, shownScale),
      choices(words.paths, settings.path, choosePath),
    ),
    legend(Object.entries(CELL_LINES).map(([cell, line]) => [words.cells[cell], lineSwatch(line)])),
    plot,
    muted(withValues(words.left, { steps: curves.memory.rnn[0].length - 1 })),
    readings,
    note,
  );
}
