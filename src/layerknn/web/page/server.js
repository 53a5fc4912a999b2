// Talks to the server. An action waits in the browser's storage until the server has it on disk.

const RETRY_MS = 1_500;
const newKey = () => [...crypto.getRandomValues(new Uint32Array(4))].map((part) => part.toString(36)).join("-");

/** Actions that the server has not acknowledged. Any tab may send them, and twice does no harm. */
const outbox = new Shelf(`outbox ${data.identity}`, () => (working ? drawWork() : drawState()));
const waiting = () => [...outbox].sort(([, a], [, b]) => a.order - b.order);

/** Why the server cannot be used at the moment, if it cannot. */
let trouble;

const ask = async (route, body) => (await request(route, body, data.identity)).json();

function send(action) {
  const order = Math.max(Date.now(), ...waiting().map(([, earlier]) => earlier.order + 1));
  outbox.set(`${action.kind} ${action.key}`, { ...action, order });
  sync();
}

/** In order, so that an undo never overtakes what it undoes. */
async function emptyOutbox() {
  while (outbox.size) {
    const [name, action] = waiting()[0];
    try {
      acknowledged(action, await ask("act", action));
    } catch (error) {
      if (error.status !== 400) throw error;
      notify(`The server refused an action, so it was not saved. ${error.message}`);
    }
    outbox.delete(name);
    drawState();
  }
}

let [syncing, syncAgain, retry] = [false, false, undefined];

/** Sends what waits, then fetches items. Only one such round runs at a time. */
async function sync() {
  syncAgain = true;
  if (syncing) return;
  syncing = true;
  clearTimeout(retry);
  try {
    while (syncAgain) {
      syncAgain = false;
      await emptyOutbox();
      await refill();
      if (view === "groups" && !document.querySelector("dialog[open]")) await countGroups();
      trouble = undefined;
    }
  } catch (error) {
    trouble = error;
    retry = setTimeout(sync, RETRY_MS);
  }
  syncing = false;
  drawState();
}

/** For a server that will not come back at this address. */
function downloadUnsaved() {
  const answers = [...outbox.values()].filter(({ kind, key }) => kind === "answer" && !outbox.has(`undo ${key}`));
  const rows = answers.flatMap(({ records, checks, label }) => records.map((record, at) => [record, spelling(label), checks[at]]));
  downloadTable("decisions.csv", ["record", "label", "check"], rows);
}

let notice;

function notify(text) {
  notice = text;
  drawAlerts();
}

function drawAlerts() {
  const where = outbox.volatile ? "in this page, so keep it open" : "in this browser";
  const kept = outbox.size
    ? `Not yet saved: ${counted(outbox.size, "action")}, kept ${where}, and sent as soon as the server is back.`
    : "All your answers are saved.";
  const text = trouble && `${trouble.message} ${kept}`;
  // Drawing the same again would take the focus from its button, and have it read out again.
  if ($("alerts").shown === `${text} ${notice}`) return;
  $("alerts").shown = `${text} ${notice}`;
  fill($("alerts"),
    text && h("p.alert.trouble", h("span", text), outbox.size && h("button", { onclick: downloadUnsaved }, "Download them")),
    notice && h("p.alert", h("span", notice), h("button", { onclick: () => notify() }, "Dismiss")));
}
