// The launch dialog: the options, beside the plan that they give.

import { call } from "../lib/api.js";
import { launch } from "../lib/fleet.js";
import { t } from "../lib/i18n.js";
import { useAction, useSettled } from "../lib/requests.js";
import { html, useState } from "../lib/ui.js";
import { Button, Check, Dialog, Field } from "../parts/controls.js";
import { Failure } from "../parts/displays.js";
import { BLANK, launchBody, withRemedy } from "./launch-form.js";
import { PlanPanel } from "./plan.js";

export function LaunchDialog({ start, catalogue, onClose }) {
  const [form, setForm] = useState({ ...BLANK, ...start });
  const launching = useAction();
  const hasModel = Boolean(form.model_name.trim());
  const planned = { ...form, model_uid: "" };
  const plan = useSettled(
    async (signal) => (hasModel ? call("POST", "v1/plan", { body: launchBody(planned), signal }) : null),
    // A half-typed hub id would be looked up on the hub.
    form.model_name === start.model_name ? 0.2 : 0.7,
    [JSON.stringify(planned)],
  );
  const isTooLarge = !plan.stale && plan.data?.fits === false;
  const blamed = [launching.error, !plan.stale && plan.error].map((error) => error?.param);
  const change = (name) => (value) => setForm((earlier) => ({ ...earlier, [name]: value }));
  const bind = (name) => ({ value: form[name], onChange: change(name), "aria-invalid": blamed.includes(name) });
  const number = (name, placeholder) => ({ ...bind(name), placeholder, inputmode: "numeric" });
  const automatic = t("Automatic");
  const choices = (unset, names) => [["", unset], ...names.map((name) => [name, name])];
  const refs = catalogue?.models.flatMap(({ alias, ref }) => (alias ? [alias, ref] : [ref]));

  function submit(event) {
    event.preventDefault();
    launching.run(async () => {
      await launch(launchBody(form), form);
      onClose();
      document.querySelector("main").scrollTo(0, 0); // to where its progress is
    });
  }
  return html`
    <${Dialog} title=${t("Launch a model")} kind="large" onClose=${onClose}>
      <form onSubmit=${submit}>
        <div class="launch">
          <div class="fields">
            <${Field} label=${t("Model")} wide required autofocus suggestions=${refs} ...${bind("model_name")}
              hint=${t("A name from the catalogue, a hub id, or a folder on the server.")} />
            <${Field} label=${t("Name")} placeholder=${t("The model's own")} ...${bind("model_uid")} />
            <${Field} label=${t("Replicas")} ...${number("replicas", "1")} />
            <${Field} label=${t("Backend")} choices=${choices(automatic, catalogue?.backends ?? [])}
              ...${bind("backend")} />
            <${Field} label=${t("Devices")} placeholder=${t("Automatic, or cuda:0")} ...${bind("devices")} />
            <${Field} label=${t("Precision")} choices=${choices(automatic, ["bfloat16", "float16", "float32"])}
              ...${bind("dtype")} />
            <${Field} label=${t("Quantise")} choices=${choices(t("No"), ["int8", "int4"])} ...${bind("quantize")} />
            <${Field} label=${t("Context, in tokens")} ...${number("context", automatic)} />
            <${Field} label=${t("KV cache")} placeholder=${t("Automatic, or 4GiB")} ...${bind("kv_cache")} />
            <${Field} label=${t("Image budget, in tokens")} ...${number("max_image_tokens", automatic)} />
            <details class="wide">
              <summary>${t("More options")}</summary>
              <div class="fields">
                <${Field} label=${t("Revision")} wide placeholder=${t("A branch, a tag or a commit")} ...${bind("revision")} />
                <${Field} label=${t("Longest queue")} ...${number("max_queue", "512")} />
                <${Field} label=${t("Unload when idle for, in seconds")} ...${number("idle_timeout", t("Never"))} />
                <${Check} label=${t("Run the layers that do not fit on the CPU")}
                  checked=${form.cpu_spill} onChange=${change("cpu_spill")} />
                <${Check} label=${t("Trust the checkpoint's own Python")}
                  checked=${form.trust_remote_code} onChange=${change("trust_remote_code")} />
                <${Field} label=${t("Other options, as JSON")} wide rows="3" class="mono"
                  placeholder='{"device_map": {…}}' ...${bind("extra")} />
              </div>
            </details>
          </div>
          <${PlanPanel} plan=${plan} hasModel=${hasModel} onRemedy=${(remedy) => setForm(withRemedy(form, remedy))} />
        </div>
        <footer>
          ${isTooLarge && html`<span class="status bad">${t("It does not fit")}</span>`}
          <${Failure} error=${launching.error} />
          <${Button} onClick=${onClose}>${t("Cancel")}<//>
          <${Button} kind="primary" type="submit" disabled=${launching.busy || isTooLarge}>${t("Launch")}<//>
        </footer>
      </form>
    <//>
  `;
}
