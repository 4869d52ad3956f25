// The system prompt, sampling, the image budget and a JSON schema.

import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Button, Field } from "../parts/controls.js";
import { changeSettings } from "./conversation.js";
import { DEFAULT_SETTINGS, readSchema } from "./request.js";

const EXAMPLE_SCHEMA = {
  type: "object",
  properties: { subject: { type: "string" }, has_text: { type: "boolean" } },
  required: ["subject", "has_text"],
  additionalProperties: false,
};

export function Settings({ settings, onClose }) {
  const bind = (name) => ({ value: settings[name], onChange: (value) => changeSettings({ [name]: value }) });
  const number = (name, placeholder = t("Default")) => ({ ...bind(name), placeholder, inputmode: "decimal" });
  const useExample = () => changeSettings({ schema: JSON.stringify(EXAMPLE_SCHEMA, null, 2) });
  return html`
    <aside class="settings" aria-label=${t("Settings")}>
      <header>
        <h2>${t("Settings")}</h2>
        <${Button} kind="quiet" onClick=${() => changeSettings(DEFAULT_SETTINGS)}>${t("Clear")}<//>
        <${Button} kind="quiet" icon="close" label=${t("Close")} onClick=${onClose} />
      </header>
      <div class="fields">
        <${Field} label=${t("System prompt")} wide rows="2" placeholder=${t("How the model should answer")}
          ...${bind("system")} />
        <h3>${t("Sampling")}</h3>
        <${Field} label=${t("Temperature")} ...${number("temperature")} />
        <${Field} label=${t("Max tokens")} ...${number("max_tokens")} />
        <${Field} label="Top-p" ...${number("top_p")} />
        <${Field} label="Top-k" ...${number("top_k")} />
        <${Field} label=${t("Repetition penalty")} ...${number("repetition_penalty")} />
        <${Field} label=${t("Seed")} ...${number("seed", t("Random"))} />
        <h3>${t("Images")}</h3>
        <${Field} label=${t("Detail")} choices=${[["", t("Full")], ["low", t("Low")]]} ...${bind("detail")} />
        <${Field} label=${t("Token budget")} ...${number("max_image_tokens")} />
        ${settings.boxes && html`
          <${Field} label=${t("Scale of boxes")} wide ...${number("scale")}
            hint=${t("What the model writes for a picture's far edges.")} />
        `}
        <h3>${t("Output")}</h3>
        <${Field} label=${t("JSON schema")} wide rows=${settings.schema ? 9 : 2} class="mono" ...${bind("schema")}
          problem=${schemaProblem(settings.schema)}
          hint=${t("The model is held to it, and is not shown it. Say in your message what you want.")} />
        ${!settings.schema && html`<${Button} onClick=${useExample}>${t("Use an example")}<//>`}
      </div>
    </aside>
  `;
}

function schemaProblem(text) {
  try {
    if (text.trim()) readSchema(text);
    return null;
  } catch (error) {
    return error.message;
  }
}
