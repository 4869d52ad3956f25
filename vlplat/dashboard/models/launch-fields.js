// The launch form's fields.

import { t } from "../lib/i18n.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import { Check, Field } from "../parts/controls.js";
import { launchLabels, OPTIONS, UNLABELLED } from "./options.js";

const PENALTIES = ["repetition_penalty", "presence_penalty", "frequency_penalty"];
const SAMPLING = ["temperature", "top_p", "top_k", "min_p", ...PENALTIES];

/** `blamed` has the names of those to mark as wrong. `name` is given for a model that already has one. */
export function LaunchFields({ form, blamed, catalogue, name: fixedName, onChange }) {
  const [labels, more] = [launchLabels(), useRef(null)];
  const shared = (name) => ({
    name,
    label: labels[name],
    onChange: (value) => onChange({ [name]: value }),
    "aria-invalid": blamed.includes(name),
  });
  const field = (name, rest) => html`<${Field} value=${form[name]} ...${shared(name)} ...${rest} />`;
  const number = (name, placeholder = OPTIONS[name].default) => field(name, { placeholder, inputmode: "numeric" });
  const decimal = (name, placeholder) => field(name, { placeholder, inputmode: "decimal" });
  const code = (name, rest) => field(name, { wide: true, rows: 2, class: "mono", ...rest });
  const tick = (name) => html`<${Check} checked=${form[name]} ...${shared(name)} />`;
  const choice = (name, unset, values = OPTIONS[name].enum.filter((own) => own !== "auto")) =>
    field(name, { choices: [["", unset], ...values.map((own) => [own, own])] });
  const byType = (name) => {
    const { type, description: hint } = OPTIONS[name];
    return type === "boolean" ? tick(name) : (["array", "object"].includes(type) ? code : field)(name, { hint });
  };
  const automatic = t("Automatic");
  const suggestions = catalogue?.models.flatMap(({ alias, ref }) => (alias ? [alias, ref] : [ref]));

  // What is wrong, or was filled in by a remedy or an earlier launch, is never left folded away.
  const notable = Object.keys(labels).filter((name) => form[name] || blamed.includes(name));
  const wasNotable = useRef([]);
  useLayoutEffect(() => {
    const fresh = [...blamed, ...notable.filter((name) => !wasNotable.current.includes(name))];
    if (fresh.some((name) => more.current.querySelector(`[name=${name}]`))) more.current.open = true;
    wasNotable.current = notable;
  }, [notable.join(), blamed.join()]);
  return html`
    <div class="fields">
      ${field("model_name", {
        wide: true,
        required: true,
        autofocus: true,
        suggestions,
        hint: t("A name from the catalogue, a hub id, or a folder on the server."),
      })}
      ${field("model_uid", fixedName ? { value: fixedName, disabled: true } : { placeholder: t("The model's own") })}
      ${number("replicas", "1")}
      ${choice("backend", automatic, catalogue?.backends ?? [])}
      ${field("devices", { placeholder: t("Automatic, or cuda:0") })}
      ${choice("dtype", automatic)}
      ${choice("quantize", t("No"))}
      ${number("context", automatic)}
      ${field("kv_cache", { placeholder: t("Automatic, or 4GiB") })}
      ${number("max_image_tokens", automatic)}
      <details class="wide" ref=${more}>
        <summary>${t("More options")}</summary>
        <div class="fields">
          ${field("revision", { wide: true, placeholder: t("A branch, a tag or a commit") })}
          ${field("lora", { wide: true, placeholder: t("A hub id, or a folder on the server") })}
          ${field("processor", { wide: true, placeholder: t("The model that it was trained from") })}
          ${choice("task", automatic)}
          ${number("tp", automatic)}
          ${choice("speculate", automatic)}
          ${decimal("gpu_fraction", automatic)}
          ${number("max_running", automatic)}
          ${number("max_queue")}
          ${number("idle_timeout", t("Never"))}
          ${tick("cpu_spill")}
          ${tick("trust_remote_code")}
          ${code("device_map", { placeholder: '{"vision": "cuda:0", …}' })}
          ${code("chat_template", { placeholder: t("Jinja, in place of the checkpoint's") })}
          ${code("aliases", { hint: t("One on each line.") })}
          ${UNLABELLED.map(byType)}
          <h3>${t("Defaults and limits for requests")}</h3>
          ${field("system", { wide: true, rows: 2 })}
          ${SAMPLING.map((name) => decimal(name, t("The model's own")))}
          ${["min_pixels", "max_pixels", "fps", "nframes"].map((name) => decimal(name, automatic))}
          ${["max_tokens", "max_images", "max_videos"].map((name) => number(name, t("No limit")))}
          <h3>${t("For vLLM, llama.cpp and bundled code")}</h3>
          ${field("remote_python", { placeholder: automatic })}
          ${field("engine_python", { wide: true, placeholder: t("A path on the worker") })}
          ${code("engine_args", { placeholder: "--enforce-eager", hint: t("One on each line.") })}
          ${code("pins", { placeholder: "transformers==4.37.2", hint: t("One on each line.") })}
          ${code("extra")}
        </div>
      </details>
    </div>
  `;
}
