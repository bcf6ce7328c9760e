function influenceFigure({ moved, values, tokens, direction, start, bin }) {
  const title = `How much each ${tokens ? "token" : "step"} moved ${moved}`;
  const colour = (value) => (value < 0 ? "31, 99, 198" : "224, 123, 26");
  const note = `Orange moved it up and blue down, starting from a blank input.${bin > 1 ? ` Each bar sums ${bin} steps.` : ""}`;
  if (!tokens) {
    const bars = { type: "bar", x0: start + (bin - 1) / 2, dx: bin, y: values, name: "", marker: { color: values.map((value) => `rgb(${colour(value)})`) } };
    return figure(title, note, chart([bars], { height: 170, bargap: values.length > 200 ? 0 : 0.15, xaxis: axis("step"), yaxis: axis("", { zeroline: true }) }));
  }
  const largest = Math.max(1e-30, ...values.map(Math.abs));
  // Letters and subwords bring their own spaces. Plain inline spans let Arabic join and mixed text find its order.
  const areWords = !tokens.some((token) => token.startsWith(" ")) && (direction === "ltr" || tokens.some((token) => token.length > 1));
  const spans = tokens.map((token, index) => {
    const style = `background:rgba(${colour(values[index])}, ${(0.65 * Math.abs(values[index])) / largest})`;
    return [html("span", { style, title: values[index] }, token), areWords && " "];
  });
  return figure(title, note, html("p", { class: areWords ? "passage words" : "passage", dir: direction }, spans));
}

function picker(id, label, names, onchange, chosen = 0) {
  const select = html("select", { id, onchange: () => onchange(select.selectedIndex) }, names.map((name) => html("option", {}, name)));
  select.selectedIndex = chosen;
  return names.length > 1 && html("label", {}, label, select);
}

// From a row of a table, or from a picture.
function openExample(number) {
  const select = document.getElementById("choose-example");
  if (select) {
    select.selectedIndex = DATA.examples.findIndex((example) => example.number === number);
    select.dispatchEvent(new Event("change"));
    select.focus({ preventScroll: true });
  }
  document.getElementById("examples").scrollIntoView();
}

function exampleSection(examples, stride) {
  const shown = html("div", { id: "example" });
  let [example, direction] = [0, 0];

  function show(chosenExample, chosenDirection) {
    [example, direction] = [chosenExample, chosenDirection];
    const { title, influence, directions } = examples[example];
    replace(shown, examples.length === 1 && muted(title), influence && influenceFigure(influence), mapFigure(directions[direction] ?? directions[0]));
  }

  show(0, 0);
  const controls = html(
    "div",
    { class: "controls" },
    picker("choose-example", "Example", examples.map(({ title }) => title), (index) => show(index, direction)),
    picker("choose-layer", "Layer", examples[0].directions.map(({ name }) => name), (index) => show(example, index)),
  );
  return section("examples", "Examples", stride > 1 && muted(`The network reads ${stride} frames of the input as one step.`), controls, shown);
}
