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

/** The short form, for lists. It has no controls, so it can stand in a button. */
function sample(entry) {
  if (entry.image) return image(entry);
  if (entry.audio) return h("span.sample.sound", `♪ ${entry.seconds.toFixed(1)} s`);
  if (entry.text !== undefined) return h("span.sample.text", { dir: "auto" }, entry.text || "(empty text)");
  const pairs = entry.fields?.map(([name, value]) => [name && h("i", `${name} `), `${value}  `]);
  return pairs && h("span.sample.text.numbers", pairs);
}

/** The whole of it. Fields that differ from those of `other` are marked. */
function wholeSample(entry, other) {
  if (entry.image) return image(entry);
  if (entry.audio) return h("audio.sample", { src: entry.audio, controls: true, ariaLabel: `Sound ${entry.id}` });
  const scrolls = { tabIndex: 0, role: "group", ariaLabel: `Content of ${entry.id}` };
  if (entry.text !== undefined) return h("div.sample.whole", { dir: "auto", ...scrolls }, entry.text || "(empty text)");
  const fields = entry.fields?.map(([name, value], at) =>
    h(other?.fields && other.fields[at]?.[1] !== value ? "div.differs" : "div", h("dt", name || `value ${at + 1}`), h("dd", value || "(empty)")));
  return fields && h("div.sample.whole", scrolls, h("dl.fields", fields));
}

const player = new Audio();

/** A button that plays a sound in a list. One sound plays at a time. */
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
