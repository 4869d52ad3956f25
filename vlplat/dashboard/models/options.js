// Launch options in the dashboard's words: in the form, in remedies and in what the server says.

import schemas from "../launch-options.js"; // the gateway writes it from protocol/launch.py
import { count, size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { withLabels } from "../lib/terms.js";

/** Each option's JSON schema, without the null that stands for leaving it out. */
export const OPTIONS = Object.fromEntries(
  Object.entries(schemas).map(([name, schema]) => [name, { ...schema, ...schema.anyOf?.[0] }]),
);

/** By the API's names. */
const translatedLabels = () => ({
  model_name: t("Model"),
  model_uid: t("Name"),
  replicas: t("Replicas"),
  task: t("Task"),
  backend: t("Backend"),
  devices: t("Devices"),
  dtype: t("Precision"),
  quantize: t("Quantise"),
  context: t("Context, in tokens"),
  kv_cache: t("KV cache"),
  max_image_tokens: t("Image budget, in tokens"),
  revision: t("Revision"),
  lora: t("LoRA adapter"),
  processor: t("Processor files from"),
  speculate: t("Speculative decoding"),
  max_queue: t("Longest queue"),
  idle_timeout: t("Unload when idle for, in seconds"),
  gpu_fraction: t("Share of each GPU"),
  max_running: t("Requests at once"),
  aliases: t("Other names"),
  system: t("System prompt"),
  temperature: t("Temperature"),
  top_p: "Top-p",
  top_k: "Top-k",
  min_p: "Min-p",
  repetition_penalty: t("Repetition penalty"),
  presence_penalty: t("Presence penalty"),
  frequency_penalty: t("Frequency penalty"),
  max_tokens: t("Max tokens"),
  min_pixels: t("Fewest pixels"),
  max_pixels: t("Most pixels"),
  fps: t("Frames a second"),
  nframes: t("Most frames"),
  max_images: t("Most images"),
  max_videos: t("Most videos"),
  cpu_spill: t("Run the layers that do not fit on the CPU"),
  trust_remote_code: t("Trust the checkpoint's own Python"),
  device_map: t("Device map"),
  chat_template: t("Chat template"),
  tp: t("Tensor-parallel GPUs"),
  engine_python: t("Engine's Python"),
  engine_args: t("Engine's arguments"),
  remote_python: t("Python version"),
  pins: t("Pinned packages"),
  extra: t("Other options, as JSON"),
});

/** The form shows these in the server's own words. */
export const UNLABELLED = Object.keys(OPTIONS).filter((name) => !(name in translatedLabels()));

export const launchLabels = () => ({
  ...translatedLabels(),
  ...Object.fromEntries(UNLABELLED.map((name) => [name, OPTIONS[name].title])),
});

export const stopFirstLabel = () => t("Stop old replicas first");

export const inLaunchTerms = (text, param) => withLabels(text, { ...launchLabels(), stop_first: stopFirstLabel() }, param);

export function optionText(name, value) {
  if (value === true) return t("Yes");
  if (typeof value === "number") return name === "kv_cache" ? size(value) : count(value);
  if (Array.isArray(value)) return value.join("\n");
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

export const isUnset = (value) => value === null || value === false || value === "auto";

/** One that asks for other hardware changes no field, and keeps the server's words. */
export function remedyText({ text, model, options, assume }) {
  const steps = Object.entries(options).map(([name, value]) => {
    const label = launchLabels()[name] ?? name;
    if (isUnset(value)) return t("Clear “{label}”.", { label });
    if (value === true) return t("Tick “{label}”.", { label });
    return t("Set “{label}” to {value}.", { label, value: optionText(name, value) });
  });
  if (model) steps.unshift(t("Launch {model}, a 4-bit checkpoint of the same shape.", { model }));
  if (options.cpu_spill || options.devices === "cpu") steps.push(t("It is then slow."));
  return assume || steps.length === 0 ? inLaunchTerms(text) : steps.join(" ");
}
