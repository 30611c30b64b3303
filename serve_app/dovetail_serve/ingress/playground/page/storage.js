// Keeps the conversation and the chosen model for as long as its tab is open. The API key is never stored.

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

/** What `store` was given, with its replies built again. Null if there is none, or it is damaged. */
function stored() {
  try {
    const { model, system, draft, turns } = JSON.parse(sessionStorage.getItem(STORED_AS));
    const texts = [model ?? "", system, draft, ...turns.map((turn) => turn.question)];
    if (!texts.every((text) => typeof text === "string")) return null;
    const rebuilt = turns.map(({ question, reply }) => ({ question, reply: Reply.fromJSON(reply) }));
    return { model, system, draft, turns: rebuilt };
  } catch {
    return null;
  }
}
