// The models that can chat, and which of them is chosen.

class ModelList {
  /** The chosen model's name. It is kept while the server cannot be asked. */
  chosen = null;
  #node;
  #onChange;
  #cards = [];
  #key = null; // the API key with which the cards were fetched
  #latest = null; // the last fetch, which outranks any earlier one

  /** `onChange` gets a notice if the server, and not the user, has changed the choice. */
  constructor(node, onChange) {
    this.#node = node;
    this.#onChange = onChange;
  }

  /** Fetches the list again, since models and adapters come and go. */
  async refresh(key) {
    const fetched = listModels(key);
    this.#latest = fetched;
    const cards = await fetched;
    if (this.#latest !== fetched && this.#key === key) return;
    this.#key = key;
    this.#show(cards.filter((card) => card.can_chat));
  }

  /** Resolves to the name of the chosen model, once a list has come for this key. */
  async ready(key) {
    if (this.#key !== key || !this.#cards.length) await this.refresh(key);
    if (!this.#cards.length) throw new ApiError({ message: NO_CHAT_MODEL });
    return this.chosen;
  }

  contextWindow(name) {
    return this.#cards.find((card) => card.id === name)?.max_model_len;
  }

  /** Whether the list says that this model reads only text. */
  refusesImages(name) {
    return this.#cards.some((card) => card.id === name && !takesImages(card));
  }

  #show(cards) {
    this.#cards = cards;
    if (!cards.length) {
      this.#node.replaceChildren("No model that can chat");
      return;
    }
    const before = this.chosen;
    if (!cards.some((card) => card.id === before)) this.chosen = cards[0].id;
    this.#draw(withoutAliases(cards, this.chosen));
    if (before && before !== this.chosen) {
      this.#onChange(`${before} is no longer served, so ${this.chosen} is now chosen.`);
    }
  }

  #draw(cards) {
    if (cards.length === 1) {
      this.#node.replaceChildren(cards[0].id);
      return;
    }
    const options = cards.map(({ id, parent }) => new Option(parent ? `${id} (adapter of ${parent})` : id, id));
    let select = this.#node.querySelector("select");
    if (!select) {
      select = Object.assign(document.createElement("select"), { ariaLabel: "Model" });
      select.onchange = () => {
        this.chosen = select.value;
        this.#onChange("");
      };
      this.#node.replaceChildren(select);
    }
    // New options would close a list that is open.
    const labels = (all) => JSON.stringify([...all].map((option) => option.text));
    if (labels(select.options) !== labels(options)) select.replaceChildren(...options);
    if (select.value !== this.chosen) select.value = this.chosen;
  }
}

function takesImages(card) {
  return Boolean(card.input_modalities?.includes("image"));
}

/**
 * The names of one model have one fingerprint. The chosen one stands for them, or else the first.
 * A model that is also served without its vision tower has that fingerprint too, but is another choice.
 */
function withoutAliases(cards, chosen) {
  const byIdentity = new Map();
  for (const card of cards) {
    const identity = `${(!card.parent && card.system_fingerprint) || card.id} ${takesImages(card)}`;
    if (!byIdentity.has(identity) || card.id === chosen) byIdentity.set(identity, card);
  }
  return [...byIdentity.values()];
}
