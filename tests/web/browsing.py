"""A reviewer at a browser, whose timing is the test's and not the machine's.

A page ignores keys that come too soon, and says so until the typing pauses. So the clock by which
it tells is replaced by one that only keys move: however loaded the machine is, the keys of a burst
come at a typist's pace, and a second's look comes before each burst. The page's polls and retries
keep real time, so a test may only wait for a state that lasts until its own next step.
"""

from contextlib import contextmanager

from playwright.sync_api import expect

# This only ends a test that would otherwise hang.
PATIENCE_MS = 60_000
REVIEWER = """(() => {
  const [KEY_MS, LOOK_MS] = [120, 1000];
  const [pending, gates, realDate, realFetch] = [new Set(), new Map(), Date.now, fetch];
  let [now, gap, away] = [0, KEY_MS, 0];

  performance.now = () => now;
  Object.defineProperty(Event.prototype, "timeStamp", { get: () => now });
  addEventListener("keydown", () => ([now, gap] = [now + gap, KEY_MS]), true);
  Date.now = () => realDate() + away;

  function awaited(promise) {
    pending.add(promise);
    return promise.finally(() => pending.delete(promise));
  }
  window.fetch = (url, options) =>
    awaited(realFetch(url, options)).finally(() => gates.get(url)?.promise);
  for (const kind of ["json", "text", "blob"]) {
    const read = Response.prototype[kind];
    Response.prototype[kind] = function () { return awaited(read.call(this)); };
  }

  window.reviewer = {
    async look() {
      do {
        await Promise.allSettled(pending);
        await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
      } while (pending.size);
      gap = LOOK_MS;
    },
    leave: (seconds) => (away += 1000 * seconds),
    withhold: (url) => void gates.set(url, Promise.withResolvers()),
    release: (url) => gates.get(url).resolve(),
  };
})()"""
expect.set_options(timeout=PATIENCE_MS)


def new_context(browser, width=1280, **options):
    context = browser.new_context(viewport={"width": width, "height": 720}, **options)
    context.set_default_timeout(PATIENCE_MS)
    context.add_init_script(REVIEWER)
    return context


def look(page):
    """Waits until the page has drawn the replies to all its requests. The next key is in time."""
    page.evaluate("reviewer.look()")


def strike(page, *bursts):
    """Types each burst of keys as a person does: after a look at what is on the screen."""
    for keys in bursts:
        look(page)
        page.keyboard.type(keys)


def leave(page, seconds):
    """Lets so much time go by on the page's calendar."""
    page.evaluate("(x) => reviewer.leave(x)", seconds)


@contextmanager
def withheld(page, route):
    """The page gets no reply from this route until the block ends, as on a slow link."""
    look(page)
    page.evaluate("(x) => reviewer.withhold(x)", f"api/{route}")
    yield
    page.evaluate("(x) => reviewer.release(x)", f"api/{route}")
