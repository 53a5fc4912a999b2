// What a page keeps in the browser.

/** A browser may refuse storage, as in a notebook's sandbox or when it is full. */
function attempt(use) {
  try {
    return use();
  } catch {
    return undefined;
  }
}

/** A map that outlasts a reload and that tabs share. Each entry is stored by itself, so no tab overwrites another's. */
class Shelf extends Map {
  #prefix;
  /** Whether the browser has refused an entry, which then lasts only while the page is open. */
  volatile = false;

  constructor(name, onchange) {
    super();
    this.#prefix = `layerknn ${name} `;
    for (const key of attempt(() => Object.keys(localStorage)) ?? []) this.#load(key);
    addEventListener("storage", ({ key }) => this.#load(key) && onchange());
    addEventListener("beforeunload", (event) => this.volatile && this.size && event.preventDefault());
  }

  #load(key) {
    if (!key?.startsWith(this.#prefix)) return false;
    const [name, value] = [key.slice(this.#prefix.length), attempt(() => JSON.parse(localStorage.getItem(key))) ?? null];
    if (value === null) super.delete(name);
    else super.set(name, value);
    return true;
  }

  set(name, value) {
    const kept = attempt(() => localStorage.setItem(this.#prefix + name, JSON.stringify(value)) ?? true);
    this.volatile ||= !kept;
    return super.set(name, value);
  }

  delete(name) {
    attempt(() => localStorage.removeItem(this.#prefix + name));
    return super.delete(name);
  }
}

/** This tab's place and settings, which outlast a reload. */
const tabKey = `layerknn tab ${data.identity}`;
const tab = attempt(() => JSON.parse(sessionStorage.getItem(tabKey))) ?? {};

function remember(changes) {
  Object.assign(tab, changes);
  attempt(() => sessionStorage.setItem(tabKey, JSON.stringify(tab)));
}

/** An apostrophe keeps a spreadsheet from running a cell. layerknn takes it off when it reads the file. */
function cell(value) {
  const text = String(value);
  return `"${/^(\s*[=+\-@]|['\t\r])/.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function downloadTable(name, header, rows) {
  const lines = [header.join(","), ...rows.map((row) => row.map(cell).join(","))].map((line) => `${line}\r\n`);
  // Without the byte order mark, Excel misreads UTF-8.
  download(name, "text/csv", "\ufeff", ...lines);
}

function download(name, type, ...parts) {
  h("a", { href: URL.createObjectURL(new Blob(parts, { type })), download: name }).click();
}

/** A class as the command line reads it. */
const spelling = (label) => (label === UNKNOWN ? data.unknownSpelling : data.spellings[label]);
