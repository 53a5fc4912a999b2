// The app's view of the status, which follows the journal.

// While the journal keeps changing, an open status view takes at most this share of the server's time.
const STATUS_LOAD = 0.2;

/** Fills `target` by `drawn(status)`. What it showed before stays until then. */
async function withStatus(target, drawn) {
  if (!target.children.length) fill(target, h("p.note", "Reading the journal…"));
  try {
    await drawn(await ask("status"));
    if (!target.closest("main").hidden) restoreScroll();
    return true;
  } catch (error) {
    fill(target, h("p.note", error.message));
    return false;
  }
}

/** Keeps what the reader has opened, moved and focused. */
function drawStatus(found) {
  const all = (selector) => [...$("status-view").querySelectorAll(selector)];
  const CONTROLS = "a, button, input, select, summary";
  const [opened, focused] = [all("details").map(({ open }) => open), all(CONTROLS).indexOf(document.activeElement)];
  const moved = all("input[id]").filter((input) => input.dataset.moved);
  // The server's template has escaped every text in it.
  $("status-view").innerHTML = found.html;
  startStatus(found);
  all("details").forEach((details, at) => (details.open = opened[at] ?? details.open));
  for (const { id, value } of moved) if ($(id)) Object.assign($(id), { value }).dispatchEvent(new Event("input", { bubbles: true }));
  all(CONTROLS)[focused]?.focus({ preventScroll: true });
  update();
}

const fetchStatus = inTurn(async () => {
  const began = Date.now();
  state.status.due = Infinity;
  // Read before the status, so that what happens in between is not missed.
  const { stamp } = await ask("news").catch(() => ({}));
  const shown = await withStatus($("status-view"), drawStatus);
  update({ status: { stamp: shown && stamp, due: began + (Date.now() - began) / STATUS_LOAD } });
});

function followStatus() {
  if (state.news.stamp !== state.status.stamp && Date.now() >= state.status.due && !topDialog()) fetchStatus();
}

function startStatusView() {
  const actions = { learn: startLearning, review: () => (location.hash = "review") };
  $("status-view").addEventListener("click", ({ target }) => actions[target.closest("[data-action]")?.dataset.action]?.());
  $("status-view").addEventListener("input", ({ target }) => (target.dataset.moved = "yes"));
}

const statusView = {
  open: fetchStatus,
  draw() {
    const learning = Boolean(state.news.learning && !state.news.learning.result);
    for (const button of $("status-view").querySelectorAll("[data-action=learn]")) button.disabled = learning;
  },
};
