// Tinting text by the probabilities of its tokens.

/** Every string reaches the page through here or through `textContent`: as text. */
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** The logprob entries behind each tinted span: several, if a character is split over tokens. */
const entriesOf = new WeakMap();

/**
 * The deltas say what is shown, and where. The logprob entries spell all that was generated, with
 * the think markers and the blanks around them, and may come before or after their text. So text
 * is shown plain at once, and is tinted as soon as it is found among the entries.
 */
class Tinter {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partial = []; // entries that have not yet made a whole character
  #pieces = []; // { text, entries } that no shown text has claimed
  #plain = null; // the text node that waits for its entries

  addText(container, text) {
    if (this.#plain?.parentNode !== container) this.#plain = container.appendChild(new Text());
    this.#plain.appendData(text);
  }

  addEntries(entries) {
    for (const entry of entries.filter((entry) => entry.bytes.length)) {
      this.#partial.push(entry);
      const text = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
      if (text) this.#pieces.push({ text, entries: this.#partial.splice(0) });
    }
    if (this.#plain?.data) this.#tint();
  }

  #tint() {
    const { data: shown, previousSibling: continues } = this.#plain;
    const spelled = this.#pieces.map((piece) => piece.text).join("");
    // A thought or an answer starts after a marker, which may itself contain the text.
    const start = continues ? spelled.indexOf(shown) : spelled.lastIndexOf(shown);
    if (start < 0) return;
    this.#take(start);
    const spans = this.#take(shown.length).map(tokenSpan);
    if (!this.#plain.previousElementSibling) spans[0].tabIndex = 0;
    this.#plain.before(...spans);
    this.#plain.data = "";
  }

  /** Removes the pieces that spell the next `length` characters, and cuts the last if need be. */
  #take(length) {
    const taken = [];
    while (length > 0) {
      const piece = this.#pieces[0];
      taken.push({ ...piece, text: piece.text.slice(0, length) });
      piece.text = piece.text.slice(length);
      if (!piece.text) this.#pieces.shift();
      length -= taken.at(-1).text.length;
    }
    return taken;
  }
}

function tokenSpan({ text, entries }) {
  const span = element("span", "token", text);
  const logprob = entries.reduce((sum, entry) => sum + entry.logprob, 0);
  span.style.setProperty("--doubt", (1 - Math.exp(logprob)).toFixed(3));
  span.tabIndex = -1;
  entriesOf.set(span, entries);
  return span;
}
