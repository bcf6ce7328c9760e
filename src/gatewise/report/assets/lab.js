// What the reader has set. It outlives a change of language.
const SETTINGS = { scale: 2, path: "memory", cell: "lstm", part: null, sentence: 0, step: 0 };

function showLab(language) {
  const words = DATA.words[language];
  const other = language === "en" ? "ar" : "en";
  const translate = () => {
    showLab(other);
    document.getElementById("language").focus();
  };
  Object.assign(document.documentElement, { lang: language, dir: language === "ar" ? "rtl" : "ltr" });
  document.title = words.title;
  replace(
    document.querySelector("main"),
    html(
      "header",
      {},
      html("div", {}, html("h1", {}, words.title), muted(words.introduction)),
      html("button", { id: "language", lang: other, onclick: translate }, DATA.words[other].language),
    ),
    gradientSection(words.gradients, DATA.gradients, SETTINGS),
    cellSection(words.cells, SETTINGS),
    stepSection(words.steps, DATA.agreement[language], document.dir, SETTINGS),
  );
}

showLab(DATA.language);
