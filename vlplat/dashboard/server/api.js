// Calling the gateway. Paths are relative, so the page also works under a proxy's prefix.

import { t } from "../lib/i18n.js";
import { translateTexts } from "../lib/phrases.js";
import { recall, Store } from "../lib/store.js";

/**
 * `role` is "admin", "chat", "none" while a key is wanted, or null until the server has said.
 * `expiry` is the server's refusal of `key`, where that has expired.
 */
export const session = new Store({
  key: recall("sessionStorage", "key") ?? recall("localStorage", "key"),
  needsKey: false,
  role: null,
  expiry: null,
});

export const endpoint = new URL(".", location.href).href.slice(0, -1);

export class ApiError extends Error {
  constructor(message, status, code, param) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

export const wasAborted = (error) => error.name === "AbortError";

export const isExpiry = (error) => error.code === "expired_api_key";

export const modelPath = (name, rest = "") => `v1/models/${encodeURIComponent(name)}${rest}`;

/** Gives the reply's JSON, with its messages in the user's language, or its text. */
export async function call(method, path, options = {}) {
  const response = await send(method, path, options);
  const isJson = response.headers.get("content-type")?.includes("json");
  return isJson ? translateTexts(await overNetwork(response.json())) : overNetwork(response.text());
}

export const get = (path, signal) => call("GET", path, { signal });

/** The chunks of a chat completion. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await send("POST", "v1/chat/completions", { body: streamed, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, isWhole] = ["", false];
  for (let piece; !(piece = await overNetwork(reader.read())).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      isWhole ||= line === "data: [DONE]";
      if (!line.startsWith("data: {")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error, 500);
      yield chunk;
    }
  }
  if (!isWhole) throw unreachable();
}

async function send(method, path, { body, signal, key = session.state.key }) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  // A header holds bytes, and the server compares those of the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await overNetwork(
    fetch(path, { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" }),
  );
  if (response.ok) return response;
  const isJson = response.headers.get("content-type")?.includes("json");
  const error = isJson && (await overNetwork(response.json())).error;
  const fromProxy = t("Something in front of the server answered HTTP {status}. Check any proxy.", response);
  const failure = error?.message ? refusal(error, response.status) : new ApiError(fromProxy, response.status, "proxy");
  if (response.status === 401 && key === session.state.key) {
    session.set({ needsKey: true, role: "none", expiry: isExpiry(failure) ? failure : null });
  }
  throw failure;
}

async function overNetwork(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error instanceof TypeError ? unreachable() : error;
  }
}

function refusal({ message, code, param, phrases }, status) {
  return translateTexts(Object.assign(new ApiError(message, status, code, param), { phrases }));
}

function unreachable() {
  const message = t("The server at {endpoint} does not answer. Check that `vlplat serve` is running.", {
    endpoint,
  });
  return new ApiError(message, 0, "unreachable");
}
