// Lists in which one row is marked, and forms in dialogs.

const markedRow = (list) => [...list.children].find((row) => row.key !== undefined && row.key === state.marked[list.id]);

/** The mark is kept apart from the focus, which a click or a dialog takes away. */
function markRow(list, row) {
  state.marked[list.id] = row?.key;
  for (const other of list.children) other.ariaCurrent = other === row ? "true" : null;
}

function moveMark(list, step) {
  const rows = [...list.children].filter((row) => row.key !== undefined);
  const row = rows[Math.max(0, Math.min(rows.length - 1, rows.indexOf(markedRow(list)) + step))];
  markRow(list, row);
  row?.focus({ preventScroll: true });
  row?.scrollIntoView({ block: "nearest" });
  newlyShown();
}

/** A row that is known by `key`, and is about `subject`. */
function listRow(kind, key, subject, ...children) {
  const row = h(`li.row.${kind}`, { tabIndex: -1, key, subject }, children);
  for (const event of ["pointerdown", "focusin"]) row.addEventListener(event, () => markRow(row.parentNode, row));
  return row;
}

/** As `redraw`, and keeps the mark and the focus on their row. */
function redrawRows(list, subject, rows) {
  const focused = list.contains(document.activeElement);
  if (!redraw(list, subject, rows)) return;
  const row = markedRow(list);
  if (row) markRow(list, row);
  if (focused) row?.focus({ preventScroll: true });
}

/** Calls `run` with the marked row's subject. A row that is out of sight is only brought into it. */
const onMarked = (list, run) => (key) => {
  const row = markedRow(list);
  if (!row) return ignoreKey();
  const { top, bottom } = row.getBoundingClientRect();
  if (top > innerHeight - 40 || bottom < 80) return moveMark(list, 0), ignoreKey();
  return run(row.subject, key);
};

const moveKeys = (list) => [
  { keys: ["j", "ArrowDown"], shown: ["j", "↓"], text: "Next row", run: () => moveMark(list, 1), repeats: true },
  { keys: ["k", "ArrowUp"], shown: ["k", "↑"], text: "Previous row", run: () => moveMark(list, -1), repeats: true },
];

/** Makes Enter, Escape and the down arrow lead from a search to the first row of its `list`. */
function leadTo(list, search) {
  search.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    search.closest("main").focus({ preventScroll: true });
    markRow(list);
    moveMark(list, 1);
  };
}

const LONGEST_NAME = 80;

/** For the name of a person or a class. A class from the training data may have a longer one already. */
const nameInput = (value = "", more = {}) =>
  h("input", { value, required: true, maxLength: Math.max(LONGEST_NAME, value.length), pattern: ".*\\S.*", autocomplete: "off", ...more });

const field = (text, input) => h("label.field-row", h("span", text), input);

/** A dialog whose button runs `submit`, and that stays open with the reason if that fails. */
function formDialog(title, kind, content, verb, submit) {
  const [problem, button] = [h("p.warning", { role: "alert" }), h("button.primary", { type: "submit" }, verb)];
  async function onsubmit(event) {
    event.preventDefault();
    button.disabled = true;
    try {
      const next = await submit();
      box.finish();
      await next?.();
    } catch (error) {
      if (box.open) problem.textContent = error.message;
      else notify(error.message);
    }
    button.disabled = false;
    if (box.open && !box.contains(document.activeElement)) button.focus();
  }
  const cancel = h("button", { onclick: () => box.close() }, "Cancel");
  const box = dialog(title, kind, h("form.stack", { onsubmit }, content, problem, h("div.buttons", button, cancel)));
  box.hasWork = () => true;
  (box.querySelector("input:not([type=checkbox])") ?? cancel).focus();
  return Object.assign(box, { button });
}
