// Keeps images over a reload. They would not fit the session storage, so they go to the cache storage.
// That outlasts the tab, so each is encrypted, with a key that only the stored conversation has.
// Browsers offer all this only over HTTPS and on loopback addresses.

const VAULT = "dovetail-images";
const KEPT_FOR_MS = 7 * 24 * 60 * 60 * 1000;
const CIPHER = { name: "AES-GCM", iv: new Uint8Array(12) }; // A key encrypts only once, so the IV can be fixed.

/** Says where a new image is kept, and with what key. The id starts with the time. */
function newTicket() {
  const key = [...crypto.getRandomValues(new Uint8Array(16))];
  return { id: `${Date.now()}-${crypto.getRandomValues(new BigUint64Array(1))[0]}`, key };
}

function keyOf(ticket) {
  return crypto.subtle.importKey("raw", Uint8Array.from(ticket.key), CIPHER.name, false, ["encrypt", "decrypt"]);
}

async function deposit(ticket, bytes) {
  try {
    const encrypted = await crypto.subtle.encrypt(CIPHER, await keyOf(ticket), bytes);
    await (await caches.open(VAULT)).put(ticket.id, new Response(encrypted));
  } catch {
    // The storage is full, or the browser does not allow it. After a reload, the page says what is gone.
  }
}

/** Resolves to the bytes that were deposited, or to null if they are gone. */
async function withdraw(ticket) {
  try {
    const kept = await caches.match(ticket.id, { cacheName: VAULT });
    return await crypto.subtle.decrypt(CIPHER, await keyOf(ticket), await kept.arrayBuffer());
  } catch {
    return null;
  }
}

/** Images go by age alone, since a page cannot tell which of them another tab still needs. */
async function sweepVault() {
  try {
    const vault = await caches.open(VAULT);
    for (const request of await vault.keys()) {
      const depositedAt = parseInt(request.url.split("/").at(-1));
      if (Date.now() - depositedAt > KEPT_FOR_MS) await vault.delete(request);
    }
  } catch {
    // The browser does not allow the storage, so there is nothing in it.
  }
}
