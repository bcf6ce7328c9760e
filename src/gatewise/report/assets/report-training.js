const GUIDE = { color: "#9aa3b3", dash: "dot", width: 1.5 };

function level(value, text) {
  const label = { text, textposition: "end", font: { size: 11, color: "#5b6578" } };
  return { type: "line", xref: "paper", x0: 0, x1: 1, y0: value, y1: value, line: GUIDE, label };
}

const upright = (x) => (x ? [{ type: "line", yref: "paper", x0: x, x1: x, y0: 0, y1: 1, line: GUIDE }] : []);
const epochAxis = (numbers) => axis("epoch", { range: [0.5, numbers.at(-1) + 0.5], ...(numbers.at(-1) < 12 && { dtick: 1 }) });
const shareAxis = (title) => axis(title, { range: [0, 1.04], tickformat: ".0%" });

// One score at a time, because each has its own units.
function validationFigure(scores, numbers, best) {
  const [plot, meaning] = [html("div"), muted()];

  function show(index) {
    const { name, values, isShare } = scores[index];
    const highest = Math.max(...values);
    const yaxis = isShare ? shareAxis(name) : axis(literal(name), Math.min(...values) >= 0 && highest > 0 ? { range: [0, 1.1 * highest] } : {});
    meaning.textContent = scores[index].meaning;
    draw(plot, [{ x: numbers, y: values, name: "", mode: "lines+markers" }], { height: 250, xaxis: epochAxis(numbers), yaxis, shapes: upright(best) });
  }

  queueMicrotask(() => show(0));
  const controls = html("div", { class: "controls" }, picker("choose-score", "Score", scores.map(({ name }) => name), show));
  return figure("Validation scores", "On data that training held out.", scores.length > 1 && controls, plot, meaning);
}

function trainingSection({ steps, loss, norm, largestNorm, threshold, clipped, epochs, best }) {
  const losses = [{ x: steps, y: loss, name: "training", mode: "lines" }];
  if (epochs.loss) losses.push({ x: epochs.steps, y: epochs.loss, name: "validation", mode: "lines+markers" });
  const norms = [
    { x: steps, y: largestNorm, name: "largest", mode: "lines", line: { color: "#b9cff0" } },
    { x: steps, y: norm, name: "mean", mode: "lines", line: { color: COLOURS[0] } },
  ];
  const sizes = [threshold, ...norm, ...largestNorm].filter((size) => size > 0);
  const normAxis = logAxis("norm", Math.min(...sizes) / 1.5, 1.5 * Math.max(...sizes));
  const clipping = { type: "bar", x: epochs.number, y: epochs.clipped, name: "" };
  return section(
    "training",
    "Training",
    columns(
      figure("Loss", best && `The model has the weights of epoch ${best.number}, at the dotted line.`, chart(losses, { xaxis: axis("step"), yaxis: axis("loss"), shapes: upright(best?.steps) })),
      epochs.scores.length > 0 && validationFigure(epochs.scores, epochs.number, best?.number),
      figure("Gradient norm before clipping", `Above ${threshold}, the gradient is scaled down.`, chart(norms, { xaxis: axis("step"), yaxis: normAxis, shapes: [level(threshold, "clipped above")] })),
      figure("How often clipping fired", `At ${percent(clipped)} of all steps.`, chart([clipping], { xaxis: epochAxis(epochs.number), yaxis: shareAxis("share of steps") })),
    ),
  );
}
