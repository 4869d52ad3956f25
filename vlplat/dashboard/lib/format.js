// Numbers and times as people read them, and fields as the API reads them.

import { t } from "./i18n.js";

export const count = (value) => value.toLocaleString("en");

export const compact = (value) => value.toLocaleString("en", { notation: "compact" });

export const inTokens = (value) => (value === 1 ? t("1 token") : t("{count} tokens", { count: value }));

export const rate = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export function size(bytes) {
  if (bytes >= 2 ** 40) return `${(bytes / 2 ** 40).toFixed(2)} TiB`;
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  if (bytes >= 2 ** 20) return `${(bytes / 2 ** 20).toFixed(bytes < 2 ** 24 ? 1 : 0)} MiB`;
  return `${Math.ceil(bytes / 2 ** 10)} KiB`;
}

export function duration(seconds) {
  if (seconds >= 1) return `${Number(seconds.toFixed(seconds < 10 ? 2 : 1))} s`;
  return `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}

export function moment(seconds) {
  const style = { dateStyle: "medium", timeStyle: "medium" };
  return new Date(seconds * 1000).toLocaleString(document.documentElement.lang, style);
}

/** `day` is as the server writes one: 2026-01-31. */
export const date = (day) =>
  new Date(day).toLocaleDateString(document.documentElement.lang, { dateStyle: "medium", timeZone: "UTC" });

/** What is no number, or too long a one for JavaScript, stays text: the server reads it, or says why not. */
export function numberOrText(text) {
  const value = Number(text);
  return Math.abs(value) <= Number.MAX_SAFE_INTEGER ? value : text;
}

/** For counts alone: in a temperature, the comma of "1,200" could be a decimal one. */
export function countOrText(typed) {
  const text = typed.normalize("NFKC"); // a Chinese keyboard types full-width digits and commas
  return numberOrText(/^[1-9]\d{0,2}([,_ ]\d{3})+$/.test(text) ? text.replace(/\D/g, "") : text);
}

/** Gives the object, or throws a SyntaxError. */
export function parseObject(text) {
  const value = JSON.parse(text);
  if (Array.isArray(value) || typeof value !== "object" || value === null) {
    throw new SyntaxError('Expected {"name": value}');
  }
  return value;
}

/** A device map as [device, "vision, layers.0-15"] pairs. Under tensor parallelism a module has several devices. */
export function modulesByDevice(deviceMap) {
  const runs = new Map();
  const places = Object.entries(deviceMap).flatMap(([module, own]) => own.split(",").map((device) => [module, device]));
  for (const [module, device] of places) {
    if (!runs.has(device)) runs.set(device, []);
    const layer = Number(/^layers\.(\d+)$/.exec(module)?.[1]);
    const run = runs.get(device).at(-1);
    if (run && run.layer + 1 === layer) Object.assign(run, { layer, end: `-${layer}` });
    else runs.get(device).push({ module, layer, end: "" });
  }
  return [...runs].map(([device, own]) => [device, own.map((run) => run.module + run.end).join(", ")]);
}
