// What the launch form holds, and the request that it stands for.

import { countOrText, parseObject } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { fieldOf, fieldsIn } from "../lib/terms.js";
import { isUnset, launchLabels, OPTIONS } from "./options.js";

// A size is typed with its unit, and the number of replicas is no option of a replica.
const typeOf = (name) => ({ kv_cache: "string", replicas: "integer" })[name] ?? OPTIONS[name]?.type;

/** By the API's names. `extra` is JSON, for the options that have no field. */
export const BLANK = Object.fromEntries(
  Object.keys(launchLabels()).map((name) => [name, typeOf(name) === "boolean" ? false : ""]),
);

export function launchBody({ extra, ...fields }) {
  const body = readObject("extra", extra);
  for (const [name, typed] of Object.entries(fields)) {
    if (typed === false || (typed !== true && !typed.trim())) continue;
    if (name in body) throw about("extra", t("{name} is also set above. Leave one out.", { name }));
    body[name] = typed === true || valueOf(name, typed);
  }
  return body;
}

/** The form for a model that runs, or for its update. */
export function formOf({ source, replicas, options }) {
  const entries = Object.entries(options);
  const fields = entries.filter(([name]) => name in BLANK).map(([name, value]) => [name, typedAs(name, value)]);
  const rest = entries.filter(([name]) => !(name in BLANK));
  const extra = rest.length ? JSON.stringify(Object.fromEntries(rest), null, 2) : "";
  return { ...BLANK, ...Object.fromEntries(fields), model_name: source, replicas: String(replicas), extra };
}

function typedAs(name, value) {
  if (typeof value === "boolean") return value;
  if (Array.isArray(value)) return value.join("\n");
  if (name === "kv_cache" && value % 2 ** 20 === 0) return value % 2 ** 30 ? `${value / 2 ** 20}MiB` : `${value / 2 ** 30}GiB`;
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

export function withRemedy(form, { model, options }) {
  const [changed, extra] = [{ ...form, model_name: model ?? form.model_name }, readObject("extra", form.extra)];
  for (const [name, value] of Object.entries(options)) {
    delete extra[name];
    if (name in BLANK) changed[name] = isUnset(value) ? BLANK[name] : typeof value === "number" ? String(value) : value;
    else if (!isUnset(value)) extra[name] = value;
  }
  return { ...changed, extra: Object.keys(extra).length ? JSON.stringify(extra, null, 2) : "" };
}

/** The field that an error is about; or where it does not say, the filled ones that its text names. */
export function blamedFields(form, { message, param }) {
  const name = param === "model" ? "model_name" : /^\w*/.exec(param ?? "")[0];
  if (name && form.extra.includes(`"${name}"`)) return ["extra"];
  return fieldOf(name, BLANK) ? [name] : fieldsIn(message, BLANK).filter((own) => form[own]);
}

function valueOf(name, typed) {
  if (name === "chat_template" || name === "system") return typed; // its white space reaches the model
  if (typeOf(name) === "object") return readObject(name, typed);
  if (typeOf(name) === "array") return typed.split("\n").flatMap((line) => line.trim() || []);
  return ["integer", "number"].includes(typeOf(name)) ? countOrText(typed.trim()) : typed.trim();
}

function readObject(name, text) {
  try {
    return text.trim() ? parseObject(text) : {};
  } catch ({ message: reason }) {
    throw about(name, t("“{label}” is not a JSON object: {reason}", { label: launchLabels()[name], reason }));
  }
}

const about = (param, message) => Object.assign(new Error(message), { param });
