// Finds a class, or anything else, by typing any part of it.

const MATCHES_SHOWN = 80;
const searchable = new WeakMap();

/** The classes whose names have all words of `query`: exact ones first, then by how they start. */
function matchingClasses(query) {
  if (!searchable.has(data.classes)) {
    searchable.set(data.classes, [...data.classes.keys(), UNKNOWN].map((label) => ({ label, name: wordsOf(nameOf(label)).join(" ") })));
  }
  const words = wordsOf(query);
  const typed = words.join(" ");
  const rank = ({ label, name }) =>
    [nameOf(label) === query.trim(), name === typed, name.startsWith(typed), words.every((word) => ` ${name}`.includes(` ${word}`)), true].indexOf(true);
  const found = searchable.get(data.classes).filter(({ name }) => words.every((word) => name.includes(word)));
  if (typed) found.sort((a, b) => rank(a) - rank(b) || a.name.length - b.name.length);
  return found.map(({ label }) => label);
}

/**
 * Asks for a class, and calls `choose` with it unless the dialog is closed.
 * `further(typed, choose)` gives options below the classes, as {text, run}. `without` are classes not to list,
 * and `remark(label)` stands beside each.
 */
function pickClass(title, choose, { further = () => [], without = [], remark = () => {} } = {}) {
  pickOption(title, "Class", "Type any part of a name", (typed) => {
    const [found, others] = [matchingClasses(typed).filter((label) => !without.includes(label)), further(typed, choose)];
    const matches = found.slice(0, MATCHES_SHOWN).map((label) => ({ text: [breakable(nameOf(label)), remark(label), guidance(label)], run: () => choose(label) }));
    const more = found.length > matches.length ? `${thousands(found.length - matches.length)} more. Type to narrow the list. ` : "";
    const note = found.length ? `${more}Enter takes the marked class.` : `No class has those words in its name.${others.length ? " The arrow keys mark a new one." : ""}`;
    return { matches, others, note };
  });
}

/** A search for a `what`. `search(typed)` gives its `matches` and any `others`, each as {text, run}, and a `note`. */
function pickOption(title, what, placeholder, search) {
  const list = h("ul.matches", { id: "matches", role: "listbox", ariaLabel: "Matches", tabIndex: -1 });
  const note = h("p.quiet", { role: "status" });
  const input = h("input", { role: "combobox", ariaExpanded: "true", ariaLabel: what, autocomplete: "off", placeholder });
  input.setAttribute("aria-controls", list.id);
  let [options, active] = [[], -1];

  function pick({ run }) {
    box.finish();
    run();
  }
  function activate(wanted) {
    active = Math.min(wanted, options.length - 1);
    for (const [at, option] of [...list.children].entries()) option.ariaSelected = String(at === active);
    input.setAttribute("aria-activedescendant", list.children[active]?.id ?? "");
    list.children[active]?.scrollIntoView({ block: "nearest" });
  }
  input.oninput = () => {
    const typed = input.value.trim();
    const { matches, others = [], note: said } = search(typed);
    options = [...matches, ...others];
    fill(list, options.map((option, at) => h(at < matches.length ? "li" : "li.further", { id: `match-${at}`, role: "option", onclick: () => pick(option) }, option.text)));
    note.textContent = said;
    // Until something is typed or marked, Enter chooses nothing. Nor does a typing error make a class.
    activate(typed && matches.length ? 0 : -1);
  };
  input.onkeydown = (event) => {
    if (event.isComposing || !["ArrowDown", "ArrowUp", "Enter"].includes(event.key)) return;
    event.preventDefault();
    if (event.key !== "Enter") activate(Math.max(0, active + (event.key === "ArrowDown" ? 1 : -1)));
    else if (active >= 0) pick(options[active]);
  };
  const box = dialog(title, "picker", input, list, note);
  input.oninput();
  input.focus();
}
