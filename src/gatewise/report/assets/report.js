const withCode = (text) => text.split("`").map((piece, index) => (index % 2 ? html("code", {}, piece) : piece));

function scoreTile({ name, value, meaning, beside }) {
  const others = beside.map(([label, other]) => html("p", {}, `${label}: ${other ?? "none"}`));
  return html("div", { class: "score" }, html("h3", {}, name), html("b", {}, value ?? "none"), others, meaning && muted(meaning));
}

function findingSection(findings) {
  const card = ({ level, text, advice }) =>
    html("div", { class: `finding ${level}` }, html("p", {}, html("b", {}, level), text), advice && muted(withCode(advice)));
  return section("findings", "Findings", findings.map(card));
}

function showReport({ title, layers, findings, task, examples, health }) {
  const isValidated = task?.scores.some(({ beside }) => beside.some(([label]) => label === "in validation"));
  replace(
    document.querySelector("main"),
    html("header", {}, html("div", {}, html("h1", {}, title), muted(layers.join(" · ")))),
    task && section("scores", "Scores", html("p", {}, withCode(task.scope)), html("div", { class: "scores" }, task.scores.map(scoreTile)), isValidated && muted("“In validation” is the score on the data that training held out.")),
    findings.length > 0 && findingSection(findings),
    task && section("results", "Results", columns(task.pictures.map(picture))),
    task?.training && trainingSection(task.training),
    exampleSection(examples, task?.stride ?? 1),
    healthSection(health),
  );
}

showReport(DATA);
