// A token's alternatives, by pointer, touch or keyboard.

const inspector = document.getElementById("inspector");
let inspected = null;

function percent(probability) {
  return probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

function visible(token) {
  return token.replace(/^bytes:(?=\\x)/, "").replace(/[ \n\t]/g, (c) => "·↵⇥"[" \n\t".indexOf(c)]);
}

function alternatives(entry) {
  const drawn = (other) => other.token === entry.token && other.logprob === entry.logprob;
  const listed = entry.top_logprobs.some(drawn) ? entry.top_logprobs : [...entry.top_logprobs, entry];
  const rows = listed.map((other) => {
    const probability = Math.exp(other.logprob);
    const cells = [element("code", "", visible(other.token)), element("span", "", percent(probability))];
    const row = element("li", drawn(other) ? "drawn" : "", ...cells);
    row.style.setProperty("--share", probability.toFixed(3));
    return row;
  });
  return element("ul", "", ...rows);
}

/** Opens the inspector on a token, or closes it for anything else. */
function inspect(target) {
  inspected?.removeAttribute("aria-describedby");
  inspected = entriesOf.has(target) ? target : null;
  inspector.hidden = !inspected;
  if (!inspected) return;
  inspected.setAttribute("aria-describedby", inspector.id);
  inspector.replaceChildren(...entriesOf.get(inspected).map(alternatives));
  placeInspector();
}

function placeInspector() {
  const gap = 6;
  const [token] = [...inspected.getClientRects()].sort((a, b) => b.width - a.width); // It may wrap.
  if (!token) return inspect(null);
  const { offsetWidth: width, offsetHeight: height } = inspector;
  const below = token.bottom + height + 2 * gap <= innerHeight;
  const { right } = inspected.parentNode.getBoundingClientRect();
  inspector.style.left = `${Math.max(gap, Math.min(token.left, right - width))}px`;
  inspector.style.top = `${below ? token.bottom + gap : Math.max(gap, token.top - height - gap)}px`;
}

/** A text is one Tab stop, and the arrow keys move that stop along its tokens. */
function walkTokens(event) {
  const token = event.target;
  if (!entriesOf.has(token) || event.altKey || event.ctrlKey || event.metaKey) return;
  const next = {
    ArrowLeft: token.previousElementSibling,
    ArrowRight: token.nextElementSibling,
    Home: token.parentNode.firstElementChild,
    End: token.parentNode.lastElementChild,
  }[event.key];
  if (!next) return;
  event.preventDefault();
  token.parentNode.querySelector("[tabindex='0']").tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
}

document.addEventListener("keydown", walkTokens);
document.addEventListener("focusin", (event) => inspect(event.target));
document.addEventListener("pointerdown", (event) => inspect(event.target));
// Not `pointerover`, which also fires when text streams in under a pointer at rest.
document.addEventListener("pointermove", ({ target }) => target !== inspected && inspect(target));
document.addEventListener("scroll", () => inspected && placeInspector(), true);
addEventListener("resize", () => inspected && placeInspector());
