// What the page says when something goes wrong: what happened, and what to do.

const NO_CHAT_MODEL = "This server has no model that can chat. The API docs show what it can do.";
const LINK_DROPPED = "A link cannot be attached. Save the image, and attach its file.";
const CHARACTERS_PER_IMAGE = 1000; // An image takes a few hundred tokens or more.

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
  const sizeOf = (message) => message.content.length + CHARACTERS_PER_IMAGE * imagesOf([message]).length;
  const size = (some) => some.reduce((sum, message) => sum + sizeOf(message), 0);
  const earlier = messages.slice(0, -1);
  const system = size(earlier.filter((message) => message.role === "system"));
  const history = size(earlier) - system;
  const latest = size(messages.slice(-1));
  const holds = `${model}, which holds ${contextWindow ?? "fewer"} tokens`;
  if (history >= Math.max(system, latest)) {
    return `The conversation has grown too long for ${holds}. Choose New chat, which keeps your message, and send it there.`;
  }
  const part = system > latest ? "system prompt" : "message";
  if (part === "message" && imagesOf(messages.slice(-1)).length) {
    if (!history) return `The message with its images is too long for ${holds}. Remove an image, or shorten the text.`;
    return `The conversation and the new images together are too long for ${holds}. Choose New chat, or remove an image.`;
  }
  if (!history) return `The ${part} is too long for ${holds}. Shorten it.`;
  return `The conversation and the ${part} together are too long for ${holds}. Choose New chat, or shorten the ${part}.`;
}

/** Says why a model that reads only text cannot answer these messages, or gives "" if it can. */
function textOnlyAdvice(model, messages) {
  const cause = `${model} does not take images`;
  if (imagesOf(messages.slice(0, -1)).length) {
    return `${cause}, and this conversation has some. Choose a model that does, or New chat.`;
  }
  return imagesOf(messages).length ? `${cause}. Remove them, or choose a model that does.` : "";
}

/** The server names an image by its place in the request, and the user knows it by its file's name. */
function imageAdvice({ message, param, status }, messages) {
  const [, turn, part] = /^messages\W+(\d+)\W+content\W+(\d+)/.exec(param) ?? [];
  const image = messages[turn]?.images?.[part];
  if (image) return `${image.name}: ${message}`;
  if (status !== 413 || !imagesOf(messages).length) return message;
  return `${message} Every image of the conversation is sent each time, so remove some, or choose New chat.`;
}
