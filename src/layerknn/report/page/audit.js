// The label audit: suspect training rows beside their neighbours.

function suspectCard(suspect) {
  const row = data.rows[suspect.row];
  const roles = [row.label, row.suggested];
  const share = (counts) => `${Math.round((100 * counts.reduce((a, b) => a + b)) / (suspect.k * counts.length))}%`;
  const votes =
    `Over all layers, ${share(suspect.for)} of its neighbours have the suggested label and ` +
    `${share(suspect.against)} its own. Shown: ${data.layers[suspect.layer]}, the layer most in favour.`;
  return h("li.suspect-row", { tabIndex: -1, row },
    h("div.summary", sample(row), h("div",
      h("h3", row.flagged && h("span.flag", "⚑"), ` #${row.id} `,
        h("small", `suspicion ${row.suspicion.toFixed(2)}${row.flagged ? "" : ", not flagged"}`)),
      h("p", "Labelled ", chip(row.label, roles), ", but its neighbours say ", chip(row.suggested, roles)),
      corrector(row))),
    h("div.beside", h("div.scroller", neighbours(suspect, roles, row, suspect.layer)), h("p.quiet", votes)));
}

function startAudit() {
  if (!$("suspects").children.length) $("suspects").append(...data.suspects.map(suspectCard));
}

const focusedSuspect = () => document.activeElement.closest(".suspect-row");

function moveSuspect(direction) {
  const current = focusedSuspect();
  (current ? (current[direction] ?? current) : $("suspects").firstChild)?.focus();
}

function correctSuspect(field) {
  const card = focusedSuspect();
  if (card) correct(card.row, card.row[field]);
  card?.focus();
}

const auditKeys = {
  j: () => moveSuspect("nextSibling"),
  k: () => moveSuspect("previousSibling"),
  a: () => correctSuspect("suggested"),
  u: () => correctSuspect("label"),
};
