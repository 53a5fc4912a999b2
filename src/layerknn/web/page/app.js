// Puts the app together: its views, and the corrections of training labels.

const AUDIT_POLL_MS = 1_000;

/** Fills `target` by `draw(status)`. What it showed before stays until then. */
async function withStatus(target, draw) {
  if (!target.children.length) fill(target, h("p.note", "Reading the journal…"));
  try {
    await draw(await ask("status"));
    if (!target.closest("main").hidden) restoreScroll();
  } catch (error) {
    fill(target, h("p.note", error.message));
  }
}

const openStatus = () => withStatus($("status-view"), (found) => {
  // The server's template has escaped every text in it.
  $("status-view").innerHTML = found.html;
  startStatus(found);
});

const openGroups = () => withStatus($("open-groups"), ({ groups }) => {
  layOutFor(groups.flatMap((group) => group.examples));
  fill($("open-groups"), groups.length
    ? groups.map((group) => groupCard(group, Object.assign(h("span.group-action"), { records: group.records })))
    : h("p.note", "There are none at the moment: no unusual number of unfamiliar inputs resemble one another."));
  return countGroups();
});

/** Gives each group its button, or says that it is done. */
async function countGroups() {
  const places = [...document.querySelectorAll(".group-action")];
  const open = await ask("open", { holder, groups: places.map(({ records }) => records) });
  for (const [at, place] of places.entries()) {
    if (place.open === open[at]) continue;
    place.open = open[at];
    const onclick = () => answerTogether({ records: place.records });
    fill(place, place.open ? h("button.primary", { onclick }, `Answer ${thousands(place.open)} together`) : h("b.saved", "✓ None is left to answer together"));
  }
}

let auditPoll;

async function openAudit() {
  clearTimeout(auditPoll);
  try {
    const found = await ask("audit");
    if (found) {
      data.audit = found.audit;
      layOutFor(found.rows);
      drawAudit(found);
      if (view === "audit") restoreScroll();
    } else {
      fill($("suspects"));
      $("audit-scope").textContent = "Comparing the training rows with one another. For a large repository this takes some minutes…";
      auditPoll = setTimeout(() => view === "audit" && openAudit(), AUDIT_POLL_MS);
    }
  } catch (error) {
    $("audit-scope").textContent = error.message;
  }
}

async function confirmCorrections(list) {
  const changes = [...corrections].map(([id, { was, label }]) => [id, was, label]);
  const problem = h("p.warning", { role: "alert" });
  async function apply() {
    button.disabled = true;
    try {
      const { changed } = await ask("relabel", { changes, confirmed: true });
      for (const [id] of changes) corrections.delete(id);
      for (const row of hand.flatMap((item) => item.pool ?? [])) row.label = changes.find(([id]) => id === row.id)?.[2] ?? row.label;
      box.close();
      list.close();
      refreshAll();
      notify(`Changed ${counted(changed, "training label")}. Now run layerknn calibrate or layerknn learn.`);
      if (view === "audit") openAudit();
    } catch (error) {
      problem.textContent = error.message;
      button.disabled = false;
    }
  }
  const button = h("button.primary", { onclick: apply, disabled: true }, `Change ${counted(changes.length, "label")}`);
  const effects = h("div.stack");
  const box = dialog("Change the training labels?", "confirm", effects, problem,
    h("div.buttons", button, h("button", { onclick: () => box.close() }, "Cancel")));
  try {
    const voided = await ask("guarantees");
    fill(effects,
      h("p", "This changes the labels in the run folder for everybody. It does not change your own data files or the model."),
      voided.length
        ? [h("p", h("b", "It voids these guarantees:")), h("ul.voided", voided.map((text) => h("li", text))),
          h("p", "No prediction is accepted until somebody runs ", h("code", "layerknn calibrate"), " or ", h("code", "layerknn learn"), ".")]
        : h("p", "No guarantee is in force that it could void. Error probabilities may be off until the detector is fitted again."));
    button.disabled = false;
  } catch (error) {
    problem.textContent = error.message;
  }
}

$("run").textContent = data.run;
document.title = `${data.run} · ${document.title}`;
startCorrections((list) => h("div.buttons",
  h("button.primary", { onclick: () => confirmCorrections(list) }, "Apply to the repository…"),
  h("button", { onclick: downloadCorrections }, "Download as a file")));
startViews({
  review: { open: openQueue, keys: [...cardKeys(desk), { keys: ["/"], run: () => document.querySelector(".actions button")?.click() }] },
  groups: { open: openGroups, keys: [{ keys: ["u"], text: "Undo your last answer", run: undo }] },
  status: { open: openStatus },
  audit: { open: openAudit, keys: auditKeys },
});
startWork();
