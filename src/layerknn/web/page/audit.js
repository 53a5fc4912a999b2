// The label audit: suspect training rows beside their neighbours.

function suspectCard(suspect, { rows, layers }, at) {
  const row = rows[suspect.row];
  const roles = [row.label, row.suggested];
  const share = (counts) => `${Math.round((100 * counts.reduce((a, b) => a + b)) / (suspect.k * counts.length))}%`;
  const votes = `Of its neighbours, ${share(suspect.for)} speak for the suggested label and ${share(suspect.against)} for its own.` +
    (layers.length > 1 ? ` These are the nearest at ${layers[suspect.layer]}, which is most in favour.` : "");
  const card = h("li.suspect-row", { tabIndex: -1, row },
    h("div.summary", wholeSample(row), h("div",
      h("h3", row.flagged && h("span.flag", "⚑"), ` #${row.id} `,
        h("small", `suspicion ${row.suspicion.toFixed(2)}${row.flagged ? "" : ", not flagged"}`)),
      h("p", "Labelled ", editor.rows.chip(row.label, roles), ", but it looks more like ", editor.rows.chip(row.suggested, roles)),
      corrector(row))),
    h("div.beside", neighbours(suspect, rows, roles, row, layers[suspect.layer]), h("p.quiet", votes)));
  for (const event of ["pointerdown", "focusin"]) card.addEventListener(event, () => markSuspect(at));
  return card;
}

const currentSuspect = () => $("suspects").children[tab.suspect ?? -1];

/** The place is kept apart from the focus, which a click or a dialog takes away. */
function markSuspect(at) {
  currentSuspect()?.removeAttribute("aria-current");
  remember({ suspect: Math.max(0, Math.min(at, $("suspects").children.length - 1)) });
  currentSuspect()?.setAttribute("aria-current", "true");
}

function moveSuspect(step) {
  markSuspect((tab.suspect ?? -1) + step);
  currentSuspect()?.focus({ preventScroll: true });
  currentSuspect()?.scrollIntoView({ block: "nearest" });
}

function auditScope({ audit, suspects }) {
  if (!audit) return "An audit compares training rows, and there are fewer than two.";
  const covered = audit.audited < audit.rows
    ? `The repository is large, so the audit covers ${thousands(audit.audited)} of its ${thousands(audit.rows)} training rows. The command “layerknn audit” covers them all.`
    : `Each of the ${thousands(audit.rows)} training rows was compared with all the others.`;
  if (!suspects.length) return `${covered} None looks more like another label than like its own.`;
  const flagged = audit.flagged ? `The labels of ${counted(audit.flagged, "row")} are flagged as likely wrong.` : "No label is clearly wrong.";
  return `${covered} ${flagged} Below ${suspects.length > 1 ? `are the ${suspects.length}` : "is the"} most suspect.`;
}

/** `found` has the audit's counts, the suspects, and the rows and layers that they name. */
function drawAudit(found) {
  $("audit-scope").textContent = auditScope(found);
  fill($("suspects"), found.suspects.map((suspect, at) => suspectCard(suspect, found, at)));
  if (tab.suspect !== undefined) markSuspect(tab.suspect);
}

const auditKeys = [
  { keys: ["j"], text: "Next row", run: () => moveSuspect(1), repeats: true },
  { keys: ["k"], text: "Previous row", run: () => moveSuspect(-1), repeats: true },
  ...correctionKeys(() => currentSuspect()?.row),
];
