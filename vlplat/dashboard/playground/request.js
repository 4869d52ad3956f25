// The chat request that a conversation and its settings stand for.

import { limitLabels } from "../keys/limits.js";
import { countOrText, numberOrText } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { fieldOf, withLabels } from "../lib/terms.js";
import { contentPart } from "./attachments/files.js";
import { readSchema } from "./schema.js";

const COUNTS = ["top_k", "max_tokens", "seed", "max_image_tokens", "thinking_budget"];
const NUMBERS = ["temperature", "top_p", "repetition_penalty", ...COUNTS];

/** By the API's names. */
export const settingLabels = () => ({
  temperature: t("Temperature"),
  max_tokens: t("Max tokens"),
  top_p: "Top-p",
  top_k: "Top-k",
  repetition_penalty: t("Repetition penalty"),
  seed: t("Seed"),
  reasoning_effort: t("Reasoning effort"),
  thinking_budget: t("Thinking budget"),
  stop_on_loop: t("Stop if it loops"),
  detail: t("Detail"),
  max_image_tokens: t("Token budget"),
  "boxes.scale": t("Scale of boxes"),
  response_format: t("JSON schema"),
});

/** As they are typed. An empty one is left to the model. */
export const DEFAULT_SETTINGS = {
  system: "",
  schema: "",
  reasoning_effort: "",
  detail: "",
  stop_on_loop: false,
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
  let parts = [];
  for (const turn of turns) {
    for (const file of turn.files) {
      files.set(`messages[${messages.length}].content[${parts.length}]`, file);
      parts.push(contentPart(file, settings.detail, urlOf));
    }
    if (turn.text) parts.push({ type: "text", text: turn.text });
    const isLast = turn === turns.at(-1);
    // A turn from before the comparison began has one answer, which both sides share.
    const answer = isLast ? "" : (turn.answers[side] ?? turn.answers[0]).text;
    if (!answer && !isLast) continue; // an empty answer is never sent, so its question joins the next
    messages.push({ role: "user", content: parts.length === 1 && turn.text ? turn.text : parts });
    if (answer) messages.push({ role: "assistant", content: answer });
    parts = [];
  }
  const body = { model, messages };
  for (const name of NUMBERS) {
    const read = COUNTS.includes(name) ? countOrText : numberOrText;
    if (settings[name].trim()) body[name] = read(settings[name].trim());
  }
  if (settings.reasoning_effort) body.reasoning_effort = settings.reasoning_effort;
  if (settings.stop_on_loop) body.stop_on_loop = true;
  if (settings.schema.trim()) {
    body.response_format = {
      type: "json_schema",
      json_schema: { name: "answer", ...readSchema(settings.schema) },
    };
  }
  if (settings.boxes && files.size) body.boxes = settings.scale.trim() ? { scale: countOrText(settings.scale.trim()) } : true;
  return { body, files };
}

/** The attachment that an error is about, if any. */
export const blamedFile = (error, files) => files.get(/^messages\[\d+\]\.content\[\d+\]/.exec(error.param)?.[0]);

export const lacksBoxes = (error) => error.param === "boxes" && error.code === "unsupported_parameter";

/** The error in the Playground's terms: a file's name for its place, and a label for a field, which is its `setting`. */
export function explain(error, files) {
  const { code, status, param } = error;
  const reworded = () => lacksBoxes(error)
    ? t("This model is not known to write boxes, so Boxes is now off. If it does, give “Scale of boxes” in the settings, such as 1000, and turn Boxes on.")
    : withLabels(error.message, status === 429 ? limitLabels() : settingLabels(), param).replace(
        /(?:at )?(messages\[\d+\]\.content\[\d+\])(?:\.\w+)*/g,
        (whole, place) => (files.has(place) ? `“${files.get(place).name}”` : whole),
      );
  return {
    code,
    status,
    param,
    setting: fieldOf(param, settingLabels()),
    get message() {
      return reworded(); // in the language of the moment
    },
  };
}
