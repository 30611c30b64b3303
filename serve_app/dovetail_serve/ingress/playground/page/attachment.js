// One image of a message: its file's bytes and its thumbnail.

const MAX_IMAGE_MIB = 32;
const THUMBNAIL_PIXELS = 480; // the longer side, which is enough for a dense screen
const SIGNATURES = {
  "image/jpeg": /^\xff\xd8\xff/,
  "image/png": /^\x89PNG\r\n\x1a\n/,
  "image/webp": /^RIFF.{4}WEBP/s,
  "image/gif": /^GIF8[79]a/,
};

/** Like the server, this goes by a file's first bytes and not by its name. */
function imageType(bytes) {
  const head = String.fromCharCode(...new Uint8Array(bytes.slice(0, 12)));
  return Object.keys(SIGNATURES).find((type) => SIGNATURES[type].test(head));
}

/** Draws an image upright at a thumbnail's size. Of an animation it draws the first frame, which the model gets. */
async function thumbnailOf(blob) {
  const bitmap = await createImageBitmap(blob);
  const scale = THUMBNAIL_PIXELS / Math.max(bitmap.width, bitmap.height);
  const canvas = element("canvas", "");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas;
}

class Attachment {
  static #lastLoad = Promise.resolve();
  /** Its thumbnail, which is in the composer or in the conversation. */
  node = element("div", "thumbnail");
  /** Resolves once the thumbnail is drawn, and `lost` is known. */
  loaded;
  /** Whether the browser failed to keep its bytes over a reload. */
  lost = false;
  #ticket;
  #blob = null;

  /** `bytes` are null for an image that is lost, and may be a promise. */
  constructor(name, ticket, bytes) {
    this.name = name;
    this.#ticket = ticket;
    this.node.title = name;
    // Images are decoded one at a time, since each photo then takes tens of megabytes.
    this.loaded = Attachment.#lastLoad.then(async () => this.#load(await bytes));
    Attachment.#lastLoad = this.loaded;
  }

  /** Throws an error with a message for the user if the file cannot be attached. */
  static async fromFile(file) {
    if (file.size > MAX_IMAGE_MIB * 2 ** 20) {
      throw new Error(`${file.name} is over ${MAX_IMAGE_MIB} MiB, which is the limit for an image.`);
    }
    // The bytes are copied now, since the file may change or go before a later turn.
    const bytes = await file.arrayBuffer().catch(() => {
      throw new Error(`${file.name} cannot be read as a file.`);
    });
    if (!imageType(bytes)) throw new Error(`${file.name} is not a JPEG, PNG, WebP or GIF image.`);
    const ticket = newTicket();
    await deposit(ticket, bytes);
    const image = new Attachment(file.name, ticket, bytes);
    await image.loaded;
    return image;
  }

  toJSON() {
    return { name: this.name, ticket: this.#ticket };
  }

  static fromJSON({ name, ticket }) {
    return new Attachment(name, ticket, withdraw(ticket));
  }

  async dataUrl() {
    await this.loaded;
    if (this.lost) throw new Error(`This request needs ${this.name}, which was not kept over the reload.`);
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(new Error(`The browser can no longer read ${this.name}.`));
      reader.readAsDataURL(this.#blob);
    });
  }

  async #load(bytes) {
    if (!bytes) {
      this.lost = true;
      this.node.append(element("span", "", `${this.name} was not kept over the reload, and is no longer sent.`));
      return;
    }
    this.#blob = new Blob([bytes], { type: imageType(bytes) });
    try {
      this.node.append(Object.assign(await thumbnailOf(this.#blob), { role: "img", ariaLabel: this.name }));
    } catch {
      // The server may read what the browser cannot, and otherwise it says what is wrong.
      this.node.append(element("span", "", this.name));
    }
  }
}

function imagesOf(messages) {
  return messages.flatMap((message) => message.images ?? []);
}

/** Turns one of the page's messages into one of the API's, in which the images come before the text. */
async function apiMessage({ role, content, images = [] }) {
  const urls = await Promise.all(images.map((image) => image.dataUrl()));
  if (!urls.length) return { role, content };
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  if (content) parts.push({ type: "text", text: content });
  return { role, content: parts };
}
