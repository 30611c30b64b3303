// The conversation, the composer and the settings.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const LEAVING = Symbol("the reason of an abort when the page is left");
let turns = []; // { question, images, reply }
let running = null; // the AbortController of the answer being streamed
let atEnd = true; // whether the end of the conversation was in view when it was last shown

const models = new ModelList(ui.model, (notice) => {
  if (notice || imagesOf(messagesFor("", tray.images)).length) showNotices([notice]);
});
const tray = new Tray(ui.tray, { onChange: showNotices, grow: following, focusAfterLast: ui.prompt });

/** Shows these notices, and says so at once if the chosen model could not read the next request's images. */
function showNotices(notices) {
  const textOnly = models.refusesImages(models.chosen) && textOnlyAdvice(models.chosen, messagesFor("", tray.images));
  ui.problem.textContent = [...notices, textOnly].filter(Boolean).join(" ");
}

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

/** A message keeps its images as attachments. They become data URLs only as it is sent. */
function messagesFor(question, images) {
  const messages = turns.flatMap((turn) => [
    { role: "user", content: turn.question, images: turn.images.filter((image) => !image.lost) },
    { role: "assistant", content: turn.reply.text },
  ]);
  if (ui.system.value.trim()) messages.unshift({ role: "system", content: ui.system.value });
  return [...messages, { role: "user", content: question, images }];
}

function requestFor(question, images) {
  const fields = { messages: messagesFor(question, images) };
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

/** Resolves to a request's fields as the API takes them, with the model's name and the images' bytes. */
async function apiFields(fields) {
  const model = fields.model ?? (await models.ready(apiKey()));
  const textOnly = models.refusesImages(model) && textOnlyAdvice(model, fields.messages);
  if (textOnly) throw new ApiError({ message: textOnly });
  return { ...fields, model, messages: await Promise.all(fields.messages.map(apiMessage)) };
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
    const fields = await Promise.race([apiFields(reply.request.fields), aborted]);
    signal.throwIfAborted();
    reply.start(fields.model);
    const { seed, choices } = await startChat({ ...reply.request, fields }, apiKey(), signal);
    reply.request = { ...reply.request, seed };
    for await (const choice of choices) following(() => reply.add(choice));
  } catch (error) {
    if (!signal.aborted) failure = error;
  }
  setRunning(null);
  if (failure?.code === "context_length_exceeded") {
    const { fields } = reply.request;
    failure.message = lengthAdvice(fields, models.contextWindow(fields.model));
  } else if (failure) {
    failure.message = imageAdvice(failure, reply.request.fields.messages);
  }
  following(() => reply.end(failure ? "failed" : signal.reason === LEAVING ? "interrupted" : "stopped", failure));
  refreshModels();
  ui.announcer.textContent = reply.begun && failure ? failure.message : reply.text;
  return failure;
}

/** Adds a turn to the conversation, and returns the element of its question. */
function addTurn({ question, images, reply }) {
  const asked = element("div", "asked");
  if (images.length) asked.append(element("div", "images", ...images.map((image) => image.node)));
  if (question) asked.append(Object.assign(element("p", "question text", question), { dir: "auto" }));
  reply.part("button").onclick = () => running || replay(reply);
  turns.push({ question, images, reply });
  ui.chat.append(asked, reply.node);
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
  return asked;
}

function saveChat() {
  const unanswered = turns.filter((turn) => !turn.reply.begun);
  const draft = [...unanswered.map((turn) => turn.question), ui.prompt.value].filter(Boolean).join("\n");
  const images = [...unanswered.flatMap((turn) => turn.images), ...tray.images];
  const answered = turns.filter((turn) => turn.reply.begun);
  store({ model: models.chosen, system: ui.system.value, draft, images, turns: answered });
}

function restoreChat() {
  const state = stored();
  if (!state) return;
  models.chosen = state.model ?? null;
  ui.system.value = state.system;
  setPrompt(state.draft);
  tray.restore(state.images);
  state.turns.forEach(addTurn);
}

async function ask(question, images) {
  const reply = new Reply(requestFor(question, images));
  tray.show([]);
  const asked = addTurn({ question, images, reply });
  setPrompt("");
  const failure = await stream(reply);
  if (!asked.isConnected) return; // A new chat was begun meanwhile.
  if (reply.begun) return saveChat();
  // Nothing came of it, so the message goes back to where it can be sent again.
  turns.pop();
  asked.remove();
  reply.node.remove();
  setPrompt([question, ui.prompt.value].filter(Boolean).join("\n"));
  tray.show([...images, ...tray.images]);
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
  if (running) return;
  // The message waits for files that are still being read, and stays in the box if one is refused.
  if (tray.reading) return void tray.reading.then((problems) => problems.length || ui.composer.requestSubmit());
  const question = ui.prompt.value.trim() ? ui.prompt.value : "";
  if (!question && !tray.images.length) return;
  const badSeed = seedProblem(ui.seed.value.trim());
  ui.seed.setCustomValidity(badSeed);
  if (badSeed) return report(new ApiError({ message: badSeed, param: "seed" }));
  showSettings(!ui.settings.checkValidity());
  if (ui.settings.reportValidity()) ask(question, tray.images);
};
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => {
  tray.attach(ui.files.files);
  ui.files.value = ""; // Otherwise choosing the same file again would be no change.
  ui.prompt.focus();
};
acceptPastes((files) => tray.attach(files));
acceptDrops(
  (files) => {
    tray.attach(files);
    ui.prompt.focus();
  },
  () => showNotices([LINK_DROPPED]),
);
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
sweepVault();
models.ready(apiKey()).catch(report);
