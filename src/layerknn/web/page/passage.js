// A text whose places are counted in code points, as Python counts them. A place is [start, end].

// These scripts put no spaces between their words, so each letter is a step of its own.
const UNSPACED = /^[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}ー]/u;

const overlap = (one, other) => one[0] < other[1] && other[0] < one[1];
const covers = (outer, inner) => outer[0] <= inner[0] && inner[1] <= outer[1];

class Passage {
  #points;
  #steps;

  constructor(text) {
    this.text = text;
    this.#points = [...text];
    this.length = this.#points.length;
  }

  slice([start, end]) {
    return this.#points.slice(start, end).join("");
  }

  /** The places of its `letters` and of its `words`. An accent stays with its letter, and a joined emoji is one. */
  get steps() {
    if (this.#steps) return this.#steps;
    const [letters, words] = [[], []];
    let [end, inWord] = [0, false];
    for (const { segment } of new Intl.Segmenter().segment(this.text)) {
      const letter = [end, (end += [...segment].length)];
      const joins = /^[\p{L}\p{N}_]/u.test(segment) && !UNSPACED.test(segment);
      if (/\S/.test(segment)) {
        letters.push(letter);
        if (joins && inWord) words.at(-1)[1] = end;
        else words.push([...letter]);
      }
      inWord = joins;
    }
    return (this.#steps = { letters, words });
  }

  /** The runs of words that begin with what was `typed`, whatever their case, accents and spaces. */
  find(typed, most) {
    const [wanted, { words }, found] = [wordsOf(typed).join(""), this.steps, []];
    for (let first = 0; wanted && first < words.length && found.length < most; first++) {
      let [read, next] = ["", first];
      while (next < words.length && read !== wanted && wanted.startsWith(read)) read += wordsOf(this.slice(words[next++])).join("");
      if (read.startsWith(wanted)) found.push([words[first][0], words[next - 1][1]]);
    }
    return found;
  }
}

const passageOf = (entry) => (entry.passage ??= new Passage(entry.text));

/** How many code points of `box`, which holds a text and nothing else, come before a point of the page. */
function offsetIn(box, node, at) {
  const before = new Range();
  before.selectNodeContents(box);
  const side = before.comparePoint(node, at);
  if (!side) before.setEnd(node, at);
  return side < 0 ? 0 : [...before.toString()].length;
}

/** The place of what the browser has selected in `box`. */
function selectedIn(box) {
  const selected = !getSelection().isCollapsed && getSelection().getRangeAt(0);
  return selected && [offsetIn(box, selected.startContainer, selected.startOffset), offsetIn(box, selected.endContainer, selected.endOffset)];
}

/** The place of the code point under the pointer. The browser gives the nearer of its two ends. */
function pointedIn(box, { clientX: x, clientY: y }) {
  const caret = document.caretPositionFromPoint?.(x, y);
  const range = caret ? new Range() : document.caretRangeFromPoint(x, y);
  if (caret) range.setStart(caret.offsetNode, caret.offset);
  const offset = offsetIn(box, range.startContainer, range.startOffset);
  range.setStart(range.startContainer, Math.max(0, range.startOffset - 1));
  const isBefore = [...range.getClientRects()].some(({ left, right, top, bottom }) => left <= x && x <= right && top <= y && y <= bottom);
  return [offset - isBefore, offset - isBefore + 1];
}
