// The images of the message that is being written, and how they get there by paste or drop.

class Tray {
  images = [];
  /** While files are being read, this is a promise of the sentences for those that are refused. */
  reading = null;
  #node;
  #onChange;
  #grow;
  #focusAfterLast;

  /**
   * `onChange` gets a sentence for each file that was refused.
   * `grow` gets a change that may make the tray taller, and must make it.
   */
  constructor(node, { onChange, grow, focusAfterLast }) {
    this.#node = node;
    this.#onChange = onChange;
    this.#grow = grow;
    this.#focusAfterLast = focusAfterLast;
  }

  /** Files are attached in the order in which they were given, however long each takes to read. */
  attach(files) {
    this.#track(this.#read([...files], this.reading)).then(this.#onChange);
  }

  /** Shows a stored draft's images, and then takes out those that the browser has not kept. */
  restore(images) {
    this.show(images);
    this.#track(this.#dropLost(images)).then((problems) => problems.length && this.#onChange(problems));
  }

  show(images) {
    this.images = [];
    this.#node.replaceChildren();
    for (const image of images) this.#add(image);
  }

  #remove(image) {
    const index = this.images.indexOf(image);
    if (index < 0) return;
    const item = this.#node.children[index];
    if (item.contains(document.activeElement)) {
      const neighbour = item.nextElementSibling ?? item.previousElementSibling;
      (neighbour?.querySelector("button") ?? this.#focusAfterLast).focus();
    }
    this.images = this.images.filter((other) => other !== image);
    item.remove();
  }

  #track(work) {
    const reading = work.then((problems) => {
      if (this.reading === reading) this.reading = null;
      return problems;
    });
    this.reading = reading;
    return reading;
  }

  async #dropLost(images) {
    await Promise.all(images.map((image) => image.loaded));
    const lost = images.filter((image) => image.lost);
    for (const image of lost) this.#remove(image);
    return lost.map((image) => `${image.name} was not kept over the reload. Attach it again.`);
  }

  async #read(files, earlier) {
    const problems = [...((await earlier) ?? [])];
    for (const file of files) {
      try {
        this.#add(await Attachment.fromFile(file));
      } catch (error) {
        problems.push(error.message);
      }
    }
    return problems;
  }

  #add(image) {
    const button = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: `Remove ${image.name}` });
    button.onclick = (event) => {
      if (event.detail > 1) return; // The second click of a double click lands on the next image.
      this.#remove(image);
      this.#onChange([]);
    };
    this.images = [...this.images, image];
    this.#grow(() => this.#node.append(element("li", "", image.node, button)));
    this.#node.scrollLeft = this.#node.scrollWidth;
  }
}

function acceptPastes(onFiles) {
  document.addEventListener("paste", ({ clipboardData }) => {
    // Word processors and spreadsheets put a picture of the copied text beside that text.
    const richText = clipboardData.getData("text/plain") && clipboardData.types.includes("text/html");
    if (clipboardData.files.length && !richText) onFiles(clipboardData.files);
  });
}

/** The browser would open a dropped file or link. All that is left to it is text dropped into a field. */
function acceptDrops(onFiles, onLink) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  const intoField = (event) => !hasFiles(event) && event.target.matches?.(":read-write");
  const highlight = (on) => document.body.classList.toggle("dropping", on);
  document.addEventListener("dragover", (event) => {
    if (!intoField(event)) event.preventDefault();
    highlight(hasFiles(event));
  });
  document.addEventListener("dragleave", () => highlight(false));
  document.addEventListener("drop", (event) => {
    highlight(false);
    if (intoField(event)) return;
    event.preventDefault();
    const { files, types } = event.dataTransfer;
    if (files.length) onFiles(files);
    else if (types.includes("text/uri-list")) onLink();
  });
}
