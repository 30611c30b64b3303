// What the page says when something goes wrong: what happened, and what to do.

const NO_CHAT_MODEL = "This server has no model that can chat. The API docs show what it can do.";

/** Says what is wrong with the text of a seed, or gives "" if nothing is. */
function seedProblem(seed) {
  const advice = "Enter one such as 42, or leave the field empty for a random seed.";
  if (!seed) return "";
  if (!/^-?[0-9]+$/.test(seed)) return `The seed must be a whole number. ${advice}`;
  const fits = -(2n ** 63n) <= BigInt(seed) && BigInt(seed) < 2n ** 64n;
  return fits ? "" : `The seed must be a whole number from −2⁶³ to 2⁶⁴ − 1. ${advice}`;
}

/** For a prompt that does not fit, this names its longest part. */
function lengthAdvice({ model, messages }, contextWindow) {
  const size = (some) => some.reduce((sum, message) => sum + message.content.length, 0);
  const earlier = messages.slice(0, -1);
  const system = size(earlier.filter((message) => message.role === "system"));
  const history = size(earlier) - system;
  const latest = size(messages.slice(-1));
  const holds = `${model}, which holds ${contextWindow ?? "fewer"} tokens`;
  if (history >= Math.max(system, latest)) {
    return `The conversation has grown too long for ${holds}. Choose New chat, which keeps your message, and send it there.`;
  }
  const part = system > latest ? "system prompt" : "message";
  if (!history) return `The ${part} is too long for ${holds}. Shorten it.`;
  return `The conversation and the ${part} together are too long for ${holds}. Choose New chat, or shorten the ${part}.`;
}
