const signed = (value) => value.toFixed(2).replace("-0.00", "0.00").replace("-", "−");
// Keeps a number's sign on its left within right-to-left text.
const isolated = (text) => `\u2066${text}\u2069`;

function bar(start, width, colour) {
  return html("div", { class: "bar" }, html("span", { style: `left:${start}%;width:${width}%;background:${colour}` }));
}

function unitTable(words, sentence, step, carrier) {
  const columns = { kept: "f ⊙ c_{t−1}", written: "i ⊙ g", c: "c_{t}", h: "o ⊙ tanh c_{t}" };
  const largest = Math.max(1, ...sentence.c.flat().map(Math.abs));
  const cell = (value) => {
    const width = (50 * Math.abs(value)) / largest;
    const drawn = value < 0 ? bar(50 - width, width, COLOURS[0]) : bar(50, width, COLOURS[1]);
    return html("td", { dir: "ltr" }, signed(value), drawn);
  };
  const headings = Object.entries(columns).map(([name, text]) => html("th", {}, words.columns[name], formula("span", text)));
  const rows = sentence.c[step].map((_, unit) =>
    html("tr", unit === carrier ? { class: "carrier" } : {}, html("td", {}, unit + 1), Object.keys(columns).map((name) => cell(sentence[name][step][unit]))),
  );
  return html("table", { class: "units" }, html("tr", {}, html("th", {}, words.unit), headings), rows);
}

function narration(words, sentence, step, { subject, carrier }) {
  const phase = step < subject ? "before" : step === subject ? "subject" : step < sentence.words.length - 1 ? "clause" : "cue";
  const gates = ["i", "f", "o"].map((name) => [name, isolated(percent(sentence[name][step][carrier]))]);
  const [c, h] = [sentence.c[step][carrier], sentence.h[step][carrier]];
  const amounts = Object.entries({ c, h, squashed: Math.tanh(c) }).map(([name, value]) => [name, isolated(signed(value))]);
  const values = { ...Object.fromEntries([...gates, ...amounts]), unit: carrier + 1 };
  return withValues(`${words.phases[phase]} ${words.gates}`, values);
}

function verbChances(verbs, chances) {
  const rows = verbs.map((verb, number) => [html("b", {}, verb), bar(0, 100 * chances[number], COLOURS[2]), html("span", {}, percent(chances[number]))]);
  return html("div", { class: "verbs" }, rows);
}

const SENTENCE_LINES = { thisSentence: { color: COLOURS[0], width: 3 }, twinSentence: { color: "#9aa3b3", dash: "dot" } };
const [WORD_WIDTH, AXIS_WIDTH] = [18, 80];

function drawCarrier(plot, words, [sentence, twin], step, carrier, rightToLeft) {
  const steps = sentence.words.length;
  const sofar = (values) => values.slice(0, step + 1).map((units) => units[carrier]);
  const line = (values, name) => ({ y: sofar(values), name: words[name], mode: "lines+markers", line: SENTENCE_LINES[name] });
  const gates = {
    type: "heatmap",
    z: ["o", "f", "i"].map((name) => sofar(sentence[name])),
    y: ["o", "f", "i"],
    yaxis: "y2",
    zmin: 0,
    zmax: 1,
    colorscale: SHUT_TO_OPEN,
    showscale: false,
    xgap: 2,
    ygap: 2,
    hovertemplate: "%{y} = %{z:.2f}<extra></extra>",
  };
  const largest = 1.2 * Math.max(...[sentence, twin].flatMap(({ c }) => c.map((units) => Math.abs(units[carrier]))));
  // A narrow screen shows as many words as fit, up to the one being read.
  const fitting = Math.min(steps, Math.floor((plot.clientWidth - AXIS_WIDTH) / WORD_WIDTH));
  const first = Math.max(0, step + 1 - fitting);
  const ends = [first - 0.5, first + fitting - 0.5];
  const ticks = { tickvals: range(steps), ticktext: sentence.words, tickangle: rightToLeft ? 90 : -90 };
  const side = rightToLeft ? "right" : "left";
  draw(plot, [line(sentence.c, "thisSentence"), line(twin.c, "twinSentence"), gates], {
    height: 330,
    showlegend: false,
    xaxis: axis("", { ...ticks, range: rightToLeft ? ends.reverse() : ends, anchor: "y2", showgrid: false }),
    yaxis: axis(words.columns.c, { domain: [0.36, 1], range: [-largest, largest], side }),
    yaxis2: axis(words.gateAxis, { domain: [0, 0.3], showgrid: false, side }),
  });
}

function stepSection(words, model, direction, settings) {
  const tokens = html("div", { class: "sentence" });
  const told = html("p", { id: "narration", "aria-live": "polite" });
  const [values, plot, verb] = [html("div"), html("div", { id: "carrier-chart" }), html("span", { class: "verb" })];
  const back = html("button", { id: "back", onclick: () => showStep(step - 1) }, words.back);
  const next = html("button", { id: "next", class: "primary", onclick: () => showStep(step + 1) }, words.next);
  let step = 0;

  // The words' buttons are made once for a sentence, so that the one in focus keeps it.
  function showSentence(number, firstStep) {
    settings.sentence = picker.value = number;
    const own = model.sentences[number].words;
    const button = (word, index) => html("button", { class: index === model.subject ? "subject" : "", onclick: () => showStep(index) }, word);
    replace(tokens, own.map(button), verb);
    showStep(firstStep);
  }

  function showStep(wanted) {
    const [sentence, twin] = [model.sentences[settings.sentence], model.sentences[settings.sentence ^ 1]];
    // The other language's sentence may be longer.
    [settings.step, step] = [wanted, Math.min(wanted, sentence.words.length - 1)];
    const [chances, buttons, focused] = [sentence.chances[step], tokens.querySelectorAll("button"), document.activeElement];
    buttons.forEach((button, index) => {
      button.classList.toggle("unread", index > step);
      button.setAttribute("aria-pressed", index === step);
    });
    [back.disabled, next.disabled] = [step === 0, step === buttons.length - 1];
    if (focused.disabled) buttons[step].focus();
    verb.textContent = next.disabled ? model.verbs[Number(chances[1] > chances[0])] : "…";
    told.textContent = narration(words, sentence, step, model);
    replace(values, unitTable(words, sentence, step, model.carrier), muted(words.guess), verbChances(model.verbs, chances));
    drawCarrier(plot, words, [sentence, twin], step, model.carrier, direction === "rtl");
  }

  queueMicrotask(() => showSentence(settings.sentence, settings.step));
  window.onresize = () => showStep(settings.step);
  const options = model.sentences.map((sentence, index) => html("option", { value: index }, sentence.words.join(" ")));
  const picker = html("select", { id: "sentence", onchange: () => showSentence(picker.selectedIndex, 0) }, options);
  const lines = legend(Object.entries(SENTENCE_LINES).map(([name, line]) => [words[name], lineSwatch(line)]));
  const facts = { accuracy: isolated(percent(model.accuracy)), unit: model.carrier + 1 };
  return html(
    "section",
    { id: "steps" },
    html("h2", {}, words.title),
    html("p", {}, withValues(words.introduction, facts)),
    html("div", { class: "controls" }, html("label", {}, words.sentence, picker), html("div", { class: "choices" }, back, next)),
    tokens,
    told,
    html(
      "div",
      { class: "columns" },
      html("figure", {}, html("h3", {}, words.now), values),
      html("figure", {}, html("h3", {}, withValues(words.sofar, facts)), lines, plot),
    ),
    muted(words.note),
  );
}
