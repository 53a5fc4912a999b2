// Finds a class by typing any part of its name.

const MATCHES_SHOWN = 80;
let searchable;

/** The classes whose names have all words of `query`: exact ones first, then by how they start. */
function matchingClasses(query) {
  searchable ??= [...data.classes.keys(), UNKNOWN].map((label) => ({ label, name: wordsOf(nameOf(label)).join(" ") }));
  const words = wordsOf(query);
  const typed = words.join(" ");
  const rank = ({ label, name }) =>
    [nameOf(label) === query.trim(), name === typed, name.startsWith(typed), words.every((word) => ` ${name}`.includes(` ${word}`)), true].indexOf(true);
  const found = searchable.filter(({ name }) => words.every((word) => name.includes(word)));
  if (typed) found.sort((a, b) => rank(a) - rank(b) || a.name.length - b.name.length);
  return found.map(({ label }) => label);
}

/** Asks for a class, and calls `choose` with it unless the dialog is closed. */
function pickClass(title, choose) {
  const list = h("ul.matches", { id: "matches", role: "listbox", ariaLabel: "Classes", tabIndex: -1 });
  const note = h("p.quiet", { role: "status" });
  const input = h("input", { role: "combobox", ariaExpanded: "true", ariaLabel: "Class", autocomplete: "off", placeholder: "Type any part of a name" });
  input.setAttribute("aria-controls", list.id);
  let [labels, active] = [[], -1];

  function pick(label) {
    box.close();
    choose(label);
  }
  function activate(wanted) {
    active = Math.min(wanted, labels.length - 1);
    for (const [at, option] of [...list.children].entries()) option.ariaSelected = String(at === active);
    input.setAttribute("aria-activedescendant", list.children[active]?.id ?? "");
    list.children[active]?.scrollIntoView({ block: "nearest" });
  }
  input.oninput = () => {
    const found = matchingClasses(input.value);
    labels = found.slice(0, MATCHES_SHOWN);
    fill(list, labels.map((label, at) => h("li", { id: `match-${at}`, role: "option", onclick: () => pick(label) }, breakable(nameOf(label)))));
    const more = found.length > labels.length ? `${thousands(found.length - labels.length)} more. Type to narrow the list. ` : "";
    note.textContent = found.length ? `${more}Enter takes the marked class.` : "No class has those words in its name.";
    // Until something is typed or marked, Enter chooses nothing.
    activate(input.value.trim() ? 0 : -1);
  };
  input.onkeydown = (event) => {
    if (event.isComposing || !["ArrowDown", "ArrowUp", "Enter"].includes(event.key)) return;
    event.preventDefault();
    if (event.key !== "Enter") activate(Math.max(0, active + (event.key === "ArrowDown" ? 1 : -1)));
    else if (active >= 0) pick(labels[active]);
  };
  const box = dialog(title, "picker", input, list, note);
  input.oninput();
  input.focus();
}
