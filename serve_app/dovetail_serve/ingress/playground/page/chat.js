// The conversation, the composer and the settings.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const LEAVING = Symbol("the reason of an abort when the page is left");
let turns = []; // { question, reply }
let running = null; // the AbortController of the answer being streamed
let atEnd = true; // whether the end of the conversation was in view when it was last shown

const models = new ModelList(ui.model, (notice) => {
  if (notice) ui.problem.textContent = notice;
});

function showSettings(open) {
  following(() => document.body.classList.toggle("settings-open", open));
  ui.toggle.ariaExpanded = open;
}

function report(error) {
  ui.problem.textContent = error.status === 401 ? "The API key is missing or wrong." : error.message;
  const control = error.status === 401 ? ui.key : ui.settings.elements.namedItem(error.param ?? "");
  if (control) {
    showSettings(true);
    control.focus();
  }
}

function apiKey() {
  return ui.key.value.trim();
}

/** A failure is not reported here, since the next message meets it too. */
function refreshModels() {
  models.refresh(apiKey()).catch(() => {});
}

function requestFor(question) {
  const messages = turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.reply.text },
  ]);
  if (ui.system.value.trim()) messages.unshift({ role: "system", content: ui.system.value });
  const fields = { messages: [...messages, { role: "user", content: question }] };
  for (const { name, type, value, checked } of ui.settings.querySelectorAll("[name]")) {
    if (type === "checkbox") fields[name] = checked || undefined;
    else if (value) fields[name] = type === "number" ? Number(value) : value;
  }
  return { fields, seed: ui.seed.value.trim() };
}

function setRunning(controller) {
  const onButton = [ui.send, ui.stop].includes(document.activeElement);
  running = controller;
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
  for (const button of ui.chat.querySelectorAll("button")) button.ariaDisabled = Boolean(running);
  if (onButton) (running ? ui.stop : ui.send).focus();
}

/** Makes a change, and keeps the end of the conversation in view if it was. */
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = ui.scroller;
  // On a narrow screen the open settings hide the conversation, which then has no height.
  if (clientHeight) atEnd = scrollHeight - scrollTop - clientHeight < 24;
  change();
  if (atEnd) ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

/** Streams into a reply. Resolves to the error that ended it, if any. */
async function stream(reply) {
  let failure = null;
  ui.problem.textContent = ui.announcer.textContent = "";
  for (const old of ui.chat.querySelectorAll(".failure")) old.hidden = true;
  setRunning(new AbortController());
  const { signal } = running;
  const aborted = new Promise((resolve) => signal.addEventListener("abort", () => resolve()));
  try {
    reply.start(reply.request.fields.model ?? (await Promise.race([models.ready(apiKey()), aborted])));
    signal.throwIfAborted();
    const { seed, choices } = await startChat(reply.request, apiKey(), signal);
    reply.request = { ...reply.request, seed };
    for await (const choice of choices) following(() => reply.add(choice));
  } catch (error) {
    if (!signal.aborted) failure = error;
  }
  setRunning(null);
  if (failure?.code === "context_length_exceeded") {
    const { fields } = reply.request;
    failure.message = lengthAdvice(fields, models.contextWindow(fields.model));
  }
  following(() => reply.end(failure ? "failed" : signal.reason === LEAVING ? "interrupted" : "stopped", failure));
  refreshModels();
  ui.announcer.textContent = reply.begun && failure ? failure.message : reply.text;
  return failure;
}

/** Adds a turn to the conversation, and returns the element of its question. */
function addTurn({ question, reply }) {
  const asked = element("p", "question text", question);
  asked.dir = "auto";
  reply.part("button").onclick = () => running || replay(reply);
  turns.push({ question, reply });
  ui.chat.append(asked, reply.node);
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
  return asked;
}

function saveChat() {
  const unanswered = turns.filter((turn) => !turn.reply.begun).map((turn) => turn.question);
  const draft = [...unanswered, ui.prompt.value].filter(Boolean).join("\n");
  const answered = turns.filter((turn) => turn.reply.begun);
  store({ model: models.chosen, system: ui.system.value, draft, turns: answered });
}

function restoreChat() {
  const state = stored();
  if (!state) return;
  models.chosen = state.model ?? null;
  ui.system.value = state.system;
  setPrompt(state.draft);
  state.turns.forEach(addTurn);
}

async function ask(question) {
  const reply = new Reply(requestFor(question));
  const asked = addTurn({ question, reply });
  setPrompt("");
  const failure = await stream(reply);
  if (!asked.isConnected) return; // A new chat was begun meanwhile.
  if (reply.begun) return saveChat();
  // Nothing came of it, so the message goes back to where it can be sent again.
  turns.pop();
  asked.remove();
  reply.node.remove();
  setPrompt([question, ui.prompt.value].filter(Boolean).join("\n"));
  if (failure) report(failure);
}

/** A replay stands under its original, and is no part of the conversation. */
async function replay(original) {
  // Under a new salt the server computes the answer again, and takes nothing from its caches.
  const fields = { ...original.request.fields, cache_salt: String(Math.random()) };
  const reply = new Reply({ ...original.request, fields });
  reply.node.classList.add("replay");
  Object.assign(reply.part(".verdict"), { textContent: "Replay", hidden: false });
  if (original.node.nextElementSibling?.matches(".replay")) original.node.nextElementSibling.remove();
  original.node.after(reply.node);
  reply.node.scrollIntoView({ block: "nearest" });
  const failure = await stream(reply);
  reply.part("button").remove();
  reply.compareWith(original);
  reply.part(".verdict").scrollIntoView({ block: "nearest" });
  if (failure?.status === 401) report(failure);
  else if (!failure) ui.announcer.textContent = reply.part(".verdict").textContent;
}

function setPrompt(text) {
  ui.prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  ui.prompt.style.height = "auto";
  ui.prompt.style.height = `${ui.prompt.scrollHeight}px`;
}

ui.composer.onsubmit = (event) => {
  event.preventDefault();
  if (running || !ui.prompt.value.trim()) return;
  const badSeed = seedProblem(ui.seed.value.trim());
  ui.seed.setCustomValidity(badSeed);
  if (badSeed) return report(new ApiError({ message: badSeed, param: "seed" }));
  showSettings(!ui.settings.checkValidity());
  if (ui.settings.reportValidity()) ask(ui.prompt.value);
};
ui.prompt.oninput = fitPrompt;
ui.seed.oninput = () => ui.seed.setCustomValidity("");
ui.prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
};
// Send and Stop take each other's place, so the second click of a double click lands on the other.
ui.send.onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};
ui.stop.onclick = (event) => {
  if (event.detail <= 1) running?.abort();
};
ui.clear.onclick = () => {
  running?.abort();
  turns = [];
  ui.chat.replaceChildren();
  saveChat();
  ui.problem.textContent = "";
  showSettings(false);
  ui.prompt.focus();
};
ui.toggle.onclick = () => showSettings(ui.toggle.ariaExpanded !== "true");
ui.key.onchange = () => {
  ui.problem.textContent = "";
  refreshModels();
};
ui.model.addEventListener("focusin", refreshModels);
addEventListener("focus", refreshModels);
addEventListener("pageshow", ({ persisted }) => persisted && refreshModels());
document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  if (inspected) inspect(null);
  else running?.abort();
});
// The browser breaks the connection before the page is hidden, which would pass for a failure.
addEventListener("beforeunload", () => running?.abort(LEAVING));
addEventListener("pagehide", saveChat);

restoreChat();
models.ready(apiKey()).catch(report);
