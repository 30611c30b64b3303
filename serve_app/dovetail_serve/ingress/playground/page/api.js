// The server's routes. Addresses are relative, so the page works behind a proxy's prefix.

if (!location.pathname.endsWith("/")) history.replaceState(null, "", `${location.origin}${location.pathname}/`);

class ApiError extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares them with the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError({ message: "The server cannot be reached. Check that it is running, and try again." });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = `The server answered with status ${response.status}.`;
  throw new ApiError(body?.error?.message ? body.error : { message }, response.status);
}

async function listModels(key) {
  return (await (await call("v1/models", key, { cache: "no-store" })).json()).data;
}

/** Starts a streamed answer. `seed` is text, since 64 bits do not fit a JavaScript number. */
async function startChat({ fields, seed }, key, signal) {
  const wanted = { stream: true, logprobs: true, top_logprobs: 5 };
  let body;
  try {
    body = JSON.stringify({ ...fields, ...wanted });
  } catch {
    throw new ApiError({ message: "The request is too large for the browser to send." }, 413);
  }
  if (seed) body = `${body.slice(0, -1)},"seed":${BigInt(seed)}}`;
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  return { seed: response.headers.get("X-Seed"), choices: choicesOf(response) };
}

async function* choicesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError({ message: "The connection was lost before the answer ended." });
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      yield* chunk.choices;
    }
  }
}
