// Puts the app together. A view may also have `draw()`, which draws it from the state, `refresh()`,
// which fetches what a step may have changed, and `forLeads`.

const APP_VIEWS = {
  review: queueView,
  groups: groupsView,
  history: historyView,
  disputes: disputesView,
  classes: classesView,
  status: statusView,
  audit: auditView,
  team: teamView,
};

function drawHeader() {
  const { reviewer, news } = state;
  document.body.classList.toggle("lead", data.lead);
  views = Object.fromEntries(Object.entries(APP_VIEWS).filter(([, one]) => isOffered(one) && (data.lead || !one.forLeads)));
  Object.assign($("name"), { hidden: !reviewer, textContent: reviewer, disabled: Boolean(data.name) });
  $("name").title = data.name ? `Signed in as a ${data.lead ? "lead" : "reviewer"}` : "Change your name";
  for (const [id, count] of [["dispute-count", news.disputes], ["proposal-count", news.proposals.length]]) {
    Object.assign($(id), { hidden: !count, textContent: thousands(count) });
  }
}

function draw() {
  drawHeader();
  views[view]?.draw?.();
  drawLastStep();
  drawAlerts();
}

$("run").textContent = data.run;
document.title = `${data.run} · ${document.title}`;
for (const start of [startQueue, startHistory, startClasses, startTeam, startStatusView, startAuditView, draw]) start();
startViews(views);
startServer();
