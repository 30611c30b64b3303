// One answer on the page: its thought, its text and its figures.

const CLOSED_BY = { budget: "ended by the budget", confidence: "ended when confident", loop: "ended on a loop" };

const INTERRUPTED =
  "This answer was cut short when the page was reloaded or left. Replay shows all of it, or you can go on from here.";

class Reply {
  node = document.getElementById("reply").content.firstElementChild.cloneNode(true);
  tokens = [];
  finishReason = null;
  #choices = [];
  #ending = null; // "done", "stopped", "failed" or "interrupted"
  #tinter = new Tinter();
  #started = performance.now();
  #firstAt = null;
  #lastAt = null;

  /** `request` is kept as it was sent, so that a replay does not depend on later settings. */
  constructor(request) {
    this.request = request;
    this.node.ariaBusy = "true";
    this.#showModel();
  }

  /** Call this as the request is sent, which may have had to wait for the list of models. */
  start(model) {
    this.request.fields.model = model;
    this.#started = performance.now();
    this.#showModel();
  }

  toJSON() {
    const times = [this.#started, this.#firstAt, this.#lastAt];
    return { request: this.request, choices: this.#choices, times, ending: this.#ending ?? "interrupted" };
  }

  /** Throws if the stored reply is damaged. */
  static fromJSON({ request, choices, times, ending }) {
    const reply = new Reply(request);
    for (const choice of choices) {
      reply.add(choice);
      choice.logprobs?.content?.forEach(alternatives);
    }
    if (!reply.begun || !times.every(Number.isFinite)) throw new TypeError("The reply is damaged.");
    [reply.#started, reply.#firstAt, reply.#lastAt] = times;
    reply.end(ending);
    return reply;
  }

  part(selector) {
    return this.node.querySelector(selector);
  }

  get text() {
    return this.part(".answer").textContent;
  }

  get begun() {
    return this.#firstAt !== null;
  }

  add({ delta, logprobs, finish_reason, thinking_closed_by }) {
    this.#choices.push({ delta, logprobs, finish_reason, thinking_closed_by });
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
    if (delta.reasoning) {
      this.part("details").hidden = false;
      this.#tinter.addText(this.part(".thought"), delta.reasoning);
    }
    if (delta.content) {
      const answer = this.part(".answer");
      const reading = this.part(".thought").contains(document.activeElement);
      if (!answer.hasChildNodes() && !reading) this.part("details").open = false;
      this.#tinter.addText(answer, delta.content);
    }
    const entries = logprobs?.content ?? [];
    this.#tinter.addEntries(entries);
    this.tokens.push(...entries.map((entry) => entry.token));
    if (CLOSED_BY[thinking_closed_by]) this.part("summary").append(`, ${CLOSED_BY[thinking_closed_by]}`);
    this.finishReason = finish_reason ?? this.finishReason;
    this.#showFigures();
  }

  end(ending, error = null) {
    this.#ending = this.finishReason && ending !== "failed" ? "done" : ending;
    this.node.ariaBusy = "false";
    this.part("button").hidden = !this.begun;
    if (error) Object.assign(this.part(".failure"), { textContent: error.message, hidden: false });
    if (this.#ending === "interrupted") Object.assign(this.part(".note"), { textContent: INTERRUPTED, hidden: false });
    const notes = { stopped: "stopped", failed: "ended by an error", interrupted: "interrupted" };
    this.#showFigures(notes[this.#ending] ?? this.#limitNote());
  }

  /** Says whether this replay drew the tokens of `original`, as far as both go. */
  compareWith(original) {
    const shared = Math.min(this.tokens.length, original.tokens.length);
    const fork = this.tokens.slice(0, shared).findIndex((token, i) => token !== original.tokens[i]);
    const whole = this.tokens.length === original.tokens.length;
    let verdict = whole ? "identical" : `identical for the ${shared} tokens that both have`;
    if (fork >= 0) verdict = `differs from token ${fork + 1} on`;
    if (shared) this.part(".verdict").append(`: ${verdict}`);
    this.node.classList.toggle("differs", fork >= 0);
  }

  #limitNote() {
    if (this.finishReason !== "length") return null;
    return this.tokens.length >= this.request.fields.max_tokens ? "cut at the token limit" : "cut at the model's limit";
  }

  #showModel() {
    this.part(".author").textContent = this.request.fields.model ?? "";
  }

  #showFigures(...notes) {
    const count = this.tokens.length;
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    const figures = [
      this.begun && `first token ${Math.round(this.#firstAt - this.#started)} ms`,
      count > 1 && seconds > 0 && `${((count - 1) / seconds).toFixed(1)} tok/s`,
      `${count} ${count === 1 ? "token" : "tokens"}`,
      this.request.seed && `seed ${this.request.seed}`,
      ...notes,
    ];
    this.part(".figures").replaceChildren(...figures.filter(Boolean).map((text) => element("span", "", text)));
  }
}
