// Talks to the server. A step waits in the browser's storage until the server has it on disk.

const RETRY_MS = 1_500;
const NEWS_MS = 3_000;
const OUTDATED = 412;

/** Classes are indices in a request and in its reply, so neither may outlive a merge of classes. */
async function ask(route, body) {
  const [{ moves }, { version }] = [state, data];
  try {
    const found = await (await request(route, body, data.identity, version)).json();
    if (moves === state.moves) return found;
  } catch (error) {
    if (error.status !== OUTDATED) throw error;
    await takeUpClasses();
    if (version === data.version) throw error;
    if (moves === state.moves) return ask(route, body);
  }
  throw Object.assign(new Error("The classes have changed meanwhile. Close this, and try again."), { status: OUTDATED });
}

/** Fetches the classes and the role as they are now. False if that has to wait for a dialog to close. */
async function takeUpClasses() {
  const fresh = await (await request("run")).json();
  const moved = data.numbers.some((number, label) => fresh.indices[number] !== label);
  if (fresh.identity !== data.identity || (moved && topDialog())) return false;
  const reopen = moved || fresh.lead !== data.lead;
  Object.assign(data, fresh);
  if (moved) {
    const hand = state.hand.map(({ record }) => ({ record }));
    Object.assign(state, { moves: state.moves + 1, hand, behind: new Map(), history: undefined, disputes: undefined, classRows: undefined });
  }
  update({ reviewer: data.name ?? state.reviewer });
  refreshAll();
  if (reopen) show(view);
  return true;
}

const inOrder = (shelf) => [...shelf].sort(([, a], [, b]) => a.order - b.order);
/** Another person's steps wait in this browser until they sign in again. */
const sendable = () => inOrder(state.outbox).filter(([, step]) => !data.name || step.reviewer === data.name);

function send(step) {
  const order = Math.max(Date.now(), ...[...state.outbox.values()].map((earlier) => earlier.order + 1));
  state.outbox.set(`${step.kind} ${step.key}`, { ...step, order });
  sync();
}

/** In order, so that an undo never overtakes what it undoes. */
async function emptyOutbox() {
  while (sendable().length) {
    const [name, step] = sendable()[0];
    try {
      acknowledged(step, await (await request("act", step, data.identity)).json());
    } catch (error) {
      if (![400, 403].includes(error.status)) throw error;
      state.refused.set(name, { ...step, reason: error.message });
    }
    for (const record of step.records) state.outdated.add(record);
    state.outbox.delete(name);
    update();
    if (step.proposal || view !== "review" || (state.news.pool && !state.hand.length)) fetchNews();
  }
}

/** Makes a function that runs `work` one at a time, and once more if it was called meanwhile. */
function inTurn(work) {
  let [running, again] = [false, false];
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      running = false;
    }
  };
}

/** Sends what waits, then fetches items and what the view needs. */
const sync = inTurn(async () => {
  clearTimeout(sync.retry);
  try {
    await emptyOutbox();
    await refill();
    await views[view].refresh?.();
    update({ trouble: undefined });
  } catch (error) {
    update({ trouble: error.status === OUTDATED ? undefined : error });
    sync.retry = setTimeout(sync, RETRY_MS);
  }
});

/** Finds out cheaply whether anybody else has changed anything. `sync` reports a lost connection. */
const fetchNews = inTurn(async () => {
  // News that were asked for before a `learn` began know nothing of it.
  const awaited = state.learning;
  const news = await ask("news").catch(() => state.news);
  const changed = news.stamp !== state.news.stamp || news.learning?.result !== state.news.learning?.result;
  const ended = awaited && awaited === state.learning && (news.learning?.number !== awaited || news.learning.result);
  update({ news, ...(ended && { learning: undefined, notice: news.learning?.result ?? "Another server is learning, or this one was restarted. The status shows the result." }) });
  if (view === "status") followStatus();
  else if (changed && (view !== "review" || !state.hand.length)) sync();
});

async function startLearning() {
  try {
    const learning = await ask("learn", {});
    update({ learning: learning.number, news: { ...state.news, learning }, notice: undefined });
  } catch (error) {
    notify(error.message);
  }
}

/** For a server that will not take them from here. The file has every step as it would be sent. */
function downloadSteps(shelf) {
  const steps = inOrder(shelf).map(([, step]) => step);
  download("unsent-answers.json", "application/json", JSON.stringify({ layerknn_steps: steps, journal: data.identity }, null, 1));
  notify("To store them, give the file to: layerknn review RUN unsent-answers.json");
}

function emptyRefused(again) {
  for (const [name, step] of inOrder(state.refused)) {
    if (again) state.outbox.set(name, step);
    state.refused.delete(name);
  }
  update();
  sync();
}

function drawAlerts() {
  const { outbox, refused, trouble, notice, learning } = state;
  const where = outbox.volatile ? "in this page, so keep it open" : "in this browser";
  const kept = outbox.size ? `Not yet saved: ${counted(outbox.size, "action")}, kept ${where} until the server is back.` : "All your answers are saved.";
  const others = outbox.size - sendable().length;
  const waiting = trouble ? `${trouble.message} ${kept}` : others && `This browser keeps ${counted(others, "action")} of another reviewer until they sign in here again.`;
  const turnedDown = refused.size && `The server refused ${counted(refused.size, "action")}, which this browser keeps. ${inOrder(refused)[0][1].reason}`;
  const button = (text, onclick) => h("button", { onclick }, text);
  const line = (kind, text, ...buttons) => text && h(`div.alert${kind}`, h("p", text), h("div.buttons", buttons));
  redraw($("alerts"), [waiting, turnedDown, notice, learning], () => [
    line(".trouble", waiting, outbox.size && button("Download them", () => downloadSteps(outbox))),
    line(".trouble", turnedDown, button("Try again", () => emptyRefused(true)), button("Download them", () => downloadSteps(refused)), button("Discard", () => emptyRefused(false))),
    line("", learning && "Learning from the answers. You can go on working meanwhile."),
    line("", notice, button("Dismiss", () => notify())),
  ]);
}

function startServer() {
  // The views leave this much room at their end, so that all of them can be scrolled clear of the alerts.
  new ResizeObserver(() => document.documentElement.style.setProperty("--alerts", `${$("alerts").offsetHeight}px`)).observe($("alerts"));
  addEventListener("beforeunload", (event) => state.outbox.size && state.trouble && event.preventDefault());
  setInterval(() => document.hidden || fetchNews(), NEWS_MS);
  sync().then(fetchNews);
}
