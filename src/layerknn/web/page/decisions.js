// A reviewer's answers in the report. They stay in the browser until they are downloaded.

const embedded = !data.repository;
/** From an input's position in the data to its label. */
const decisions = new Shelf(`decision ${data.identity}`, refreshAll);
const decisionOn = (entry) => decisions.get(String(entry.index));
const hasEvidence = (entry) => entry.layers ?? entry.doubts;
const UNDO_STEPS = 200;

function setDecision(index, label) {
  if (label === undefined) decisions.delete(String(index));
  else decisions.set(String(index), label);
  refreshAll();
}

function note(step) {
  remember({ steps: [...(tab.steps ?? []), step].slice(-UNDO_STEPS) });
}

function answerWith(label) {
  note({ index: listed[place].index, before: decisionOn(listed[place]) });
  setDecision(listed[place].index, label);
}

function nextUnanswered() {
  const next = listed.findIndex((entry, at) => at > place && decisionOn(entry) === undefined);
  select(next < 0 ? place : next, true);
  $("detail").scrollIntoView({ block: "start" });
}

const reportDesk = {
  current: () => listed[place],
  decide(label) {
    answerWith(label);
    nextUnanswered();
  },
  skip() {
    note({ index: listed[place].index, skipped: true });
    nextUnanswered();
  },
  undo() {
    const step = tab.steps?.pop();
    if (!step) return;
    remember({});
    if (!step.skipped) setDecision(step.index, step.before);
    goTo(step.index);
  },
  trace(entry) {
    if (!entry.layers) throw new Error(entry.problem ?? NO_ROOM);
    return entry;
  },
};
const NO_ROOM = "This file had no room for the evidence of this prediction. Make a report on fewer inputs, or use the review app, which has it for all.";

function figures(entry) {
  if (entry.problem) return false;
  const roles = rolesOf(entry);
  const shown = (label) => editor.chip(label, roles, entry);
  const figure = (name, ...value) => h("div", h("dt", name), h("dd", ...value));
  const few = entry.set?.map((label) => chip(label, roles));
  return h("dl.figures",
    embedded && figure(data.answer, shown(entry.class)),
    data.scored && figure("Model's own confidence", percent(entry.softmax)),
    embedded && data.hasModel && figure("Second opinion", shown(entry.second)),
    figure("Like training data?", entry.unlike ? "no" : "yes", h("small", `p = ${entry.p.toPrecision(2)}`)),
    entry.truth !== undefined &&
      figure("True label", shown(entry.truth), h("small", isWrong(entry) ? `✗ ${data.who} is wrong` : `✓ ${data.who} is right`)),
    few && figure("Prediction set", few.length ? few : "empty", entry.setSize > few.length && h("small", `and ${entry.setSize - few.length} more`)));
}

function drawPrediction(entry) {
  const title = [h("h2", `Input #${entry.id}`, verdicts(entry)), h("span", `Chance that ${data.who} is wrong `, h("strong", percent(entry.error)))];
  if (embedded && !editor.oneClass) return fill($("detail"), h("div.heading", title, figures(entry)), entry.problem && problemNote(entry), editor.form(entry));
  if (embedded) {
    return fill($("detail"), h("div.summary", wholeSample(entry), h("div.heading", title, figures(entry))),
      entry.layers ? layerView(entry, entry) : h("p.note", entry.problem ?? NO_ROOM));
  }
  const answered = live(h("p.answered", { role: "status" }), () => decisionOn(entry) !== undefined &&
    ["✓ You answered ", editor.chip(decisionOn(entry), rolesOf(entry), entry), " ", h("button", { onclick: () => answerWith(undefined) }, "Remove the answer")]);
  entry.draft ??= decisionOn(entry);
  drawCard($("detail"), reportDesk, [title, answered], [figures(entry), !hasEvidence(entry) && !entry.problem && h("p.quiet", NO_ROOM)]);
}

function downloadDecisions() {
  const answered = data.queue.filter((entry) => decisionOn(entry) !== undefined).sort((a, b) => a.index - b.index);
  // A text that was cut would pass for the input itself.
  const whole = ({ text = "" }) => (text.endsWith("…") ? "" : text);
  const header = ["id", "prediction", "confidence", "label", "check", ...(answered.some(whole) ? ["text"] : [])];
  const row = (entry) => [entry.id, editor.spelling(entry.class), entry.softmax, editor.spelling(decisionOn(entry)), `${data.detector}/${entry.ood}`, whole(entry)];
  downloadTable("decisions.csv", header, answered.map((entry) => row(entry).slice(0, header.length)));
}

function startDecisions() {
  live($("decisions"), () => {
    $("decisions").disabled = !decisions.size;
    return ["Download decisions ", h("b.count", thousands(decisions.size))];
  });
  $("decisions").onclick = downloadDecisions;
  const wanted = data.queue.filter((entry) => entry.review);
  live($("progress"), () => {
    const done = wanted.filter((entry) => decisionOn(entry) !== undefined).length;
    return [
      wanted.length && [`${thousands(done)} of ${thousands(wanted.length)} to review are answered`, meter(done / wanted.length)],
      decisions.volatile && h("b.warning", "This browser will not keep your answers. Download them before you close the page."),
      decisions.size && h("span", "Download them, and apply them with ", h("code", "layerknn review RUN decisions.csv")),
    ];
  });
}
