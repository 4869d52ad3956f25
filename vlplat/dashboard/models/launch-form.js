// What the launch form holds, and the request that it stands for.

import { numberOrText, parseObject } from "../lib/format.js";
import { t } from "../lib/i18n.js";

/** By the API's names. `extra` is JSON, for the options that have no field. */
export const BLANK = {
  model_name: "",
  model_uid: "",
  replicas: "",
  revision: "",
  backend: "",
  dtype: "",
  quantize: "",
  devices: "",
  context: "",
  kv_cache: "",
  max_image_tokens: "",
  max_queue: "",
  idle_timeout: "",
  cpu_spill: false,
  trust_remote_code: false,
  extra: "",
};
const NUMBERS = ["replicas", "context", "max_image_tokens", "max_queue", "idle_timeout"];

export function launchBody({ extra, ...fields }) {
  const body = readExtra(extra);
  for (const [name, typed] of Object.entries(fields)) {
    const value = typeof typed === "string" ? typed.trim() : typed;
    if (!value) continue;
    if (name in body) throw aboutExtra(t("{name} is also set above. Leave one out.", { name }));
    body[name] = NUMBERS.includes(name) ? numberOrText(value) : value;
  }
  return body;
}

export function withRemedy(form, { model, options }) {
  const [changed, extra] = [{ ...form, model_name: model ?? form.model_name }, readExtra(form.extra)];
  for (const [name, value] of Object.entries(options)) {
    const isUnset = value === null || value === "auto";
    delete extra[name];
    if (name in BLANK) changed[name] = isUnset ? BLANK[name] : typeof value === "number" ? String(value) : value;
    else if (!isUnset) extra[name] = value;
  }
  return { ...changed, extra: Object.keys(extra).length ? JSON.stringify(extra, null, 2) : "" };
}

function readExtra(text) {
  try {
    return text.trim() ? parseObject(text) : {};
  } catch (error) {
    throw aboutExtra(t("The other options are not a JSON object: {reason}", { reason: error.message }));
  }
}

const aboutExtra = (message) => Object.assign(new Error(message), { param: "extra" });
