// Keeps the conversation and the chosen model for as long as its tab is open. The API key is never stored.
// Of an image, only its name and its ticket to the vault are stored here.

const STORED_AS = `dovetail:${location.pathname}`;

/** A long conversation is stored without its tokens' alternatives, which take most of the room. */
function store(state) {
  const withoutAlternatives = (name, value) => (name === "top_logprobs" ? [] : value);
  for (const replacer of [null, withoutAlternatives]) {
    try {
      sessionStorage.removeItem(STORED_AS);
      return sessionStorage.setItem(STORED_AS, JSON.stringify(state, replacer));
    } catch {
      // The storage is full, or the browser does not allow it.
    }
  }
}

/** A reviver for `JSON.parse`. Each later request names an image again, and all get the same object. */
function imageReviver() {
  const byId = new Map();
  const revive = (image) => {
    if (!byId.has(image.ticket.id)) byId.set(image.ticket.id, Attachment.fromJSON(image));
    return byId.get(image.ticket.id);
  };
  return (name, value) => (name === "images" ? value.map(revive) : value);
}

/** What `store` was given, with its images and replies built again. Null if there is none, or it is damaged. */
function stored() {
  try {
    const { model, system, draft, images = [], turns } = JSON.parse(sessionStorage.getItem(STORED_AS), imageReviver());
    const texts = [model ?? "", system, draft, ...turns.map((turn) => turn.question)];
    if (!texts.every((text) => typeof text === "string")) return null;
    const rebuilt = turns.map(({ question, images = [], reply }) => ({ question, images, reply: Reply.fromJSON(reply) }));
    return { model, system, draft, images, turns: rebuilt };
  } catch {
    return null;
  }
}
