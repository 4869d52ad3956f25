// The chat request that a conversation and its settings stand for.

import { numberOrText, parseObject } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { contentPart } from "./files.js";

const NUMBERS = [
  "temperature",
  "top_p",
  "top_k",
  "max_tokens",
  "repetition_penalty",
  "seed",
  "max_image_tokens",
];

/** As they are typed. An empty one is left to the model. */
export const DEFAULT_SETTINGS = {
  system: "",
  schema: "",
  detail: "",
  boxes: false,
  scale: "",
  ...Object.fromEntries(NUMBERS.map((name) => [name, ""])),
};

const inline = (attachment) => attachment.prefix + attachment.base64;

/**
 * The request for the last turn, with the earlier answers of one `side` as its history.
 * `files` gives each attachment by its place, as the server's `part` and `param` name it.
 */
export function chatRequest({ model, side, turns, settings }, urlOf = inline) {
  const messages = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const files = new Map();
  for (const turn of turns) {
    turn.files.forEach((file, index) => files.set(`messages[${messages.length}].content[${index}]`, file));
    const parts = turn.files.map((file) => contentPart(file, settings.detail, urlOf));
    if (turn.text) parts.push({ type: "text", text: turn.text });
    messages.push({ role: "user", content: turn.files.length ? parts : turn.text });
    if (turn === turns.at(-1)) break;
    // A turn from before the comparison began has one answer, which both sides share.
    messages.push({ role: "assistant", content: (turn.answers[side] ?? turn.answers[0]).text });
  }
  const body = { model, messages };
  for (const name of NUMBERS) {
    if (settings[name].trim()) body[name] = numberOrText(settings[name].trim());
  }
  if (settings.schema.trim()) {
    body.response_format = {
      type: "json_schema",
      json_schema: { name: "answer", schema: readSchema(settings.schema) },
    };
  }
  if (settings.boxes && files.size) body.boxes = settings.scale.trim() ? { scale: numberOrText(settings.scale) } : true;
  return { body, files };
}

export function readSchema(text) {
  try {
    return parseObject(text);
  } catch (error) {
    throw new Error(t("The JSON schema cannot be read: {reason}. Mend it, or empty it.", { reason: error.message }));
  }
}

/** The attachment that an error is about, if any. */
export const blamedFile = (error, files) => files.get(/^messages\[\d+\]\.content\[\d+\]/.exec(error.param)?.[0]);

/** The server's message in the Playground's terms: a file's name for its place, and a setting for a field. */
export function explain(error, files) {
  if (error.param === "boxes" && error.code === "unsupported_parameter") {
    return t("This model's scale for boxes is not known. Give one in the settings, such as 1000, or turn Boxes off.");
  }
  return error.message.replace(/(?:at )?(messages\[\d+\]\.content\[\d+\])(?:\.\w+)*/g, (whole, place) =>
    files.has(place) ? `“${files.get(place).name}”` : whole,
  );
}
