// A lead's work on the training labels: the audit, and the applying of corrections.

const AUDIT_POLL_MS = 1_000;

async function openAudit() {
  clearTimeout(openAudit.poll);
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
      openAudit.poll = setTimeout(() => view === "audit" && openAudit(), AUDIT_POLL_MS);
    }
  } catch (error) {
    $("audit-scope").textContent = error.message;
  }
}

async function confirmCorrections(list) {
  const changes = pendingCorrections().map(({ id, was, label }) => [id, was, label]);
  const effects = h("div.stack");
  const box = formDialog("Change the training labels?", "confirm", effects, `Change ${counted(changes.length, "label")}`, async () => {
    const { changed } = await ask("relabel", { changes, confirmed: true });
    for (const [id] of changes) corrections.delete(id);
    for (const row of state.hand.flatMap((item) => item.pool ?? [])) row.label = changes.find(([id]) => id === row.id)?.[2] ?? row.label;
    list.close();
    refreshAll();
    notify(`Changed ${counted(changed, "training label")}. Now run layerknn calibrate or layerknn learn.`);
    if (view === "audit") openAudit();
  });
  box.button.disabled = true;
  try {
    const voided = await ask("guarantees");
    fill(effects,
      h("p", `This changes the labels in the run folder for everybody. It does not change your own data files${data.hasModel ? " or the model" : ""}.`),
      voided.length
        ? [h("p", h("b", "It voids these guarantees:")), h("ul.voided", voided.map((text) => h("li", text))),
          h("p", "No prediction is accepted until somebody runs ", h("code", "layerknn calibrate"), " or ", h("code", "layerknn learn"), ".")]
        : h("p", "No guarantee is in force that it could void. Error probabilities may be off until the detector is fitted again."));
    box.button.disabled = false;
  } catch (error) {
    fill(effects, h("p.warning", error.message));
  }
}

const startAuditView = () => startCorrections((list) => h("div.buttons",
  h("button.primary.for-leads", { onclick: () => confirmCorrections(list) }, "Apply to the repository…"),
  h("button", { onclick: downloadCorrections }, "Download as a file")));

const auditView = { forLeads: true, open: openAudit, keys: auditKeys };
