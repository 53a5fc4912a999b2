// Lets the page in: it keeps the key that goes with the cookie, and gets the `data` about the run.

const PATIENCE_MS = 40_000;
const KEY_NAME = `layerknn key ${location.pathname}`;

let pageKey = givenKey;
try {
  if (pageKey) localStorage.setItem(KEY_NAME, pageKey);
  else pageKey = localStorage.getItem(KEY_NAME);
} catch {
  // Without storage, the key lasts while the page is open.
}
// A restarted server has a new key. The tab that is opened with it hands it to the others.
addEventListener("storage", ({ key, newValue }) => key === KEY_NAME && (pageKey = newValue ?? pageKey));
history.replaceState(null, "", location.pathname + location.hash);

async function request(route, body, journal = "", version = "") {
  const response = await fetch(`api/${route}`, {
    headers: { "Content-Type": "application/json", "X-Layerknn-Token": pageKey, "X-Layerknn-Journal": journal, "X-Layerknn-Version": version },
    signal: AbortSignal.timeout(PATIENCE_MS),
    // No referrer. Under the page's own policy, a browser may also hide the origin, which the server checks.
    referrer: "",
    referrerPolicy: "same-origin",
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (!response.ok) {
    const plain = response.headers.get("Content-Type")?.startsWith("text/plain");
    const message = plain ? await response.text() : `The server does not answer (${response.status}).`;
    throw Object.assign(new Error(message), { status: response.status });
  }
  return response;
}

try {
  const textContent = givenData ? JSON.stringify(givenData) : await (await request("run")).text();
  document.body.append(Object.assign(document.createElement("script"), { id: "data", type: "application/json", textContent }));
} catch (error) {
  document.body.textContent = error.message;
  // The scripts that follow cannot run.
  await new Promise(() => {});
}
