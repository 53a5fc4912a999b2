// Draws an input or a training row: an image, a text, a sound or the fields of a table's row.

const hasSample = (entry) => ["image", "text", "audio", "fields"].some((kind) => entry[kind] !== undefined);

/** Lays the page out for the kind of sample that `entries` have. */
function layOutFor(entries) {
  const first = entries.find(hasSample);
  if (!first) return;
  const short = data.classes.every((name) => name.length <= 16);
  document.body.classList.toggle("images", Boolean(first.image));
  document.body.classList.toggle("compact", Boolean(first.image) && short);
}

function image(entry) {
  return h(`img.sample${entry.tiny ? ".tiny" : ""}`, { src: entry.image, alt: `Image ${entry.id}` });
}

function waveform({ peaks }) {
  const d = [...peaks].map((peak, at) => `M${at + 0.5} ${9.5 - peak}v${2 * peak + 1}`).join("");
  return svg("svg", { class: "wave", viewBox: `0 0 ${peaks.length} 20`, preserveAspectRatio: "none", "aria-hidden": true }, svg("path", { d }));
}

/** A training row that is a word has it in its `context`, as what stands before it, the word, and what follows. */
const textOf = ({ text, context }) => (context ? [context[0], h("mark", context[1]), context[2]] : text || "(empty text)");

/** The short form, for lists. It has no controls, so it can stand in a button. Beside `other`, a table's row shows only what differs. */
function sample(entry, other) {
  if (entry.image) return image(entry);
  if (entry.audio) return h("span.sample.sound", waveform(entry), `${entry.seconds.toFixed(1)} s`);
  if (entry.text !== undefined) return h("span.sample.text", { dir: "auto" }, textOf(entry));
  if (!entry.fields) return undefined;
  const shown = entry.fields.filter(([name, value], at) => !name || other?.fields?.[at]?.[1] !== value);
  const lead = shown.length < entry.fields.length && h("i", shown.length ? "The same, but for " : "The same in every field");
  return h("span.sample.text", lead, shown.map(([name, value]) => [h("span.field", name && h("i", `${name} `), value), " "]));
}

/** The whole of it. Fields that differ from those of `other` are marked. */
function wholeSample(entry, other) {
  if (entry.image) return image(entry);
  if (entry.audio) {
    return h("div.sample.clip", h("audio", { src: entry.audio, controls: true, ariaLabel: `Sound ${entry.id}` }),
      h("span.quiet", entry.kept < entry.seconds && `The first ${entry.kept} of `, `${entry.seconds.toFixed(1)} s`));
  }
  const scrolls = { tabIndex: 0, role: "group", ariaLabel: `Content of ${entry.id}` };
  if (entry.text !== undefined) return h("div.sample.whole", { dir: "auto", ...scrolls }, textOf(entry));
  const fields = entry.fields?.map(([name, value], at) =>
    h(other?.fields && other.fields[at]?.[1] !== value ? "div.differs" : "div", h("dt", name || `value ${at + 1}`), h("dd", value || "(empty)")));
  return fields && h("div.sample.whole", scrolls, h("dl.fields", fields));
}

const player = new Audio();

function silenceOthers({ target }) {
  for (const sound of [player, ...document.querySelectorAll("audio")]) if (sound !== target) sound.pause();
}
for (const source of [document, player]) source.addEventListener("play", silenceOthers, true);

/** A button that plays a sound in a list. */
function playButton(entry) {
  const onclick = () => {
    player.src = entry.audio;
    player.play().catch(() => {}); // The next sound has interrupted it.
  };
  return entry.audio && h("button.play", { onclick, ariaLabel: `Play ${entry.id}` }, "▶");
}

function enlarge(entry) {
  if (hasSample(entry)) dialog(`Input #${entry.id}`, "large", wholeSample(entry));
}
