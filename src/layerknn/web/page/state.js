// All that the app's page knows. It changes through `update`, after which everything is drawn from it.

const newKey = () => [...crypto.getRandomValues(new Uint32Array(4))].map((part) => part.toString(36)).join("-");

const state = {
  /** This tab's seat, and the person at it. */
  holder: tab.holder ?? newKey(),
  reviewer: data.name ?? tab.reviewer ?? attempt(() => localStorage.getItem("layerknn reviewer")),
  /** Whether the queue has been opened. Until then the tab takes no items. */
  working: false,
  lastActive: Date.now(),
  /** The items in hand. The first is on the screen, and one without a `pool` has yet to arrive. */
  hand: tab.record ? [{ record: tab.record, draft: labelOf(tab.draft) }] : [],
  /** The records that the server has leased to this tab, and those acted on since it was asked. */
  held: [],
  touched: new Set(),
  counts: undefined,
  answeredBefore: tab.answeredBefore,
  /** The steps that can be undone, the items behind them by key, and the one undone last. */
  steps: tab.steps ?? [],
  behind: new Map(),
  undone: tab.undone,
  /** Steps that the server has not acknowledged. Any tab may send them, and twice does no harm. */
  outbox: new Shelf(`outbox ${data.identity}`, () => update()),
  /** Steps that the server would not take. They stay until the reviewer discards them. */
  refused: new Shelf(`refused ${data.identity}`, () => update()),
  /** Why the server cannot be used at the moment, and what else the reviewer should know. */
  trouble: undefined,
  notice: undefined,
  news: { proposals: [], disputes: 0 },
  /** The number of the `learn` that this tab waits for. */
  learning: undefined,
  /** How often classes have moved to other indices, which outdates all that was fetched before. */
  moves: 0,
  /** What the lists show. Each is undefined until it has arrived. */
  history: undefined,
  disputes: undefined,
  classRows: undefined,
  links: undefined,
  /** The records whose rows are outdated or ticked, and the key of the marked row in each list. */
  outdated: new Set(),
  ticked: [],
  marked: {},
  /** The news' stamp when the status was fetched, and the time before which it is not fetched again. */
  status: { stamp: undefined, due: 0 },
};

const seat = () => ({ holder: state.holder, reviewer: state.reviewer });

function update(changes) {
  Object.assign(state, changes);
  const { reviewer, steps, undone, answeredBefore, hand } = state;
  remember({ reviewer, steps, undone, answeredBefore, record: hand[0]?.record, draft: numberOf(hand[0]?.draft) });
  draw();
}

const notify = (notice) => update({ notice });

/** Fills `element` unless it shows `subject` already, since drawing again takes the focus and is read out. */
function redraw(element, subject, content) {
  const shown = JSON.stringify([subject, data.version]);
  if (element.shown === shown) return false;
  element.shown = shown;
  fill(element, content());
  return true;
}

// The seat is stored only while the page is away, so a reload keeps it and a copied tab does not.
remember({ holder: undefined });
addEventListener("pagehide", () => remember({ holder: state.holder }));
addEventListener("pageshow", () => remember({ holder: undefined }));
