const LOWEST_GRADIENT = 1e-16;

function gradientFigure({ distances, gradients, isTop, isCut }) {
  const lines = Object.entries(gradients).map(([state, y]) => ({ x: distances, y, name: literal(state), mode: distances.length > 1 ? "lines" : "markers", hovertemplate: "%{x} steps: %{y:.1e}" }));
  const values = Object.values(gradients).flat().filter((value) => value > 0);
  const ends = [Math.max(LOWEST_GRADIENT, Math.min(1e-7, ...values)), 3 * Math.max(1, ...values)];
  const below = isTop ? "" : " It comes down through the layers above, from both ends if they read both ways.";
  const cut = isCut ? ` Over the last ${(distances.at(-1) + 1).toLocaleString("en")} steps.` : "";
  // A gradient that dies within the first hundredth of a sequence would be a vertical line.
  const lastSeen = Math.max(1, ...lines.map(({ y }) => distances[y.findLastIndex((value) => value > LOWEST_GRADIENT)] ?? 0));
  const xaxis = axis("steps back", { range: [0, Math.max(1, Math.min(distances.at(-1), 5 * lastSeen))] });
  const layout = { showlegend: true, xaxis, yaxis: logAxis("norm", ...ends), shapes: [level(1e-6, "too small to learn from")] };
  return figure("Gradient against distance", `How much of the last output's gradient reaches each earlier state.${below}${cut}`, chart(lines, layout));
}

function halfLifeFigure({ halfLives, lasting, isGated, length }) {
  const units = range(halfLives.length).filter((unit) => halfLives[unit] !== null).sort((a, b) => halfLives[b] - halfLives[a]);
  const method = isGated ? "The steps in which a unit's gate lets half of its memory go." : "The steps until a small nudge to a unit has shrunk to half.";
  const note = lasting ? `${method} For ${lasting} of ${lasting + units.length} units that did not happen.` : method;
  if (!units.length) return figure("Memory half-life", note);
  const y = units.map((unit) => halfLives[unit]);
  const points = { y, text: units.map(String), mode: "markers", hovertemplate: "unit %{text}: %{y:.3g} steps<extra></extra>" };
  const ends = [Math.min(1, ...y) / 2, 2 * Math.max(length, ...y)];
  const layout = { xaxis: axis("units, longest memory first"), yaxis: logAxis("steps", ...ends), shapes: [level(length, "typical length")] };
  return figure("Memory half-life", note, chart([points], layout));
}

function gateFigure({ gates }) {
  const points = Object.entries(gates).map(([gate, [x, y]]) => ({
    x,
    y,
    name: literal(gate),
    mode: "markers",
    marker: { opacity: 0.65, size: 7 },
    hovertemplate: "unit %{pointNumber}: shut %{x}, open %{y}",
  }));
  const share = (title) => axis(title, { range: [-4, 104], ticksuffix: "%" });
  const note = "A dot is one unit's gate. In the top left corner it is always open, and in the bottom right always shut.";
  return points.length > 0 && figure("Gate saturation", note, chart(points, { showlegend: true, xaxis: share("time below 0.1"), yaxis: share("time above 0.9") }));
}

function unitFigure(health) {
  const numbers = (units) => [...units.slice(0, 12), ...(units.length > 12 ? ["…"] : [])].join(", ");
  const listed = (units) => (units.length ? `${units.length} (no. ${numbers(units)})` : "0");
  const rows = health.map(({ name, units, saturated, dead }) => [name, units, listed(saturated), listed(dead)].map((text) => [text]));
  const note = "A saturated unit sits at a flat end of tanh for 90% of the steps. A dead one never changes.";
  return figure("Saturated and dead units", note, table(["Layer", "Units", "Saturated", "Dead"], rows));
}

function healthSection(health) {
  const [sample, shown] = [muted(), columns()];

  function show(index) {
    const { rows, steps } = health[index];
    sample.textContent = `Measured on ${rows === 1 ? "one sequence" : `${rows} sequences`}, ${steps.toLocaleString("en")} steps in all.`;
    replace(shown, gradientFigure(health[index]), halfLifeFigure(health[index]), gateFigure(health[index]), unitFigure(health));
  }

  const top = health.findIndex(({ isTop }) => isTop);
  show(top);
  const controls = html("div", { class: "controls" }, picker("choose-health", "Layer", health.map(({ name }) => name), show, top));
  return section("health", "Gradients and memory", sample, controls, shown);
}
