// The update dialog: the launch form, filled in with what runs.

import { size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useState } from "../lib/ui.js";
import { Button, Check, Dialog } from "../parts/controls.js";
import { Failure, Notice } from "../parts/displays.js";
import { call, get } from "../server/api.js";
import { fleet, occupancy } from "../server/fleet.js";
import { useAction, usePoll, useSettled } from "../server/requests.js";
import { startUpdate } from "../server/updates.js";
import { LaunchFields } from "./launch-fields.js";
import { BLANK, blamedFields, formOf, launchBody, withRemedy } from "./launch-form.js";
import { inLaunchTerms, launchLabels, OPTIONS, stopFirstLabel } from "./options.js";
import { PlanPanel } from "./plan.js";

/** `start` has the fields to change at once, and may have `stop_first`. */
export function UpdateDialog({ model, start, onClose }) {
  const [running] = useState(model);
  const [{ stop_first: stopsFirst = false, ...edits }, setEdits] = useState(start);
  const updating = useAction();
  const catalogue = usePoll((signal) => get("v1/catalogue", signal), 60);
  const before = formOf(running);
  const isOther = (edits.model_name ?? running.source).trim() !== running.source;
  const dropped = Object.keys(running.options).filter((name) => isOther && OPTIONS[name]?.ofCheckpoint && !(name in edits));
  const form = { ...before, ...Object.fromEntries(dropped.map((name) => [name, BLANK[name]])), ...edits };
  const hasModel = Boolean(form.model_name.trim());

  // A field cannot show every value exactly, such as an argument that ends in a space.
  function body() {
    const untouched = Object.entries(running.options).filter(([name]) => name in BLANK && form[name] === before[name]);
    return { replicas: 1, ...launchBody(form), ...Object.fromEntries(untouched) };
  }
  const plan = useSettled(
    // Replicas are replaced one at a time.
    async (signal) => (hasModel ? call("POST", "v1/plan", { body: { ...body(), replicas: 1 }, signal }) : null),
    isOther ? 0.7 : 0.2,
    [JSON.stringify(form), occupancy(useStore(fleet).models)],
  );
  const blamed = [updating.error, !plan.stale && plan.error].filter(Boolean).flatMap((own) => blamedFields(form, own));

  function change(changes) {
    setEdits((earlier) => ({ ...earlier, ...changes }));
    updating.clearError();
  }
  function remedy(chosen) {
    change(Object.fromEntries(Object.entries(withRemedy(form, chosen)).filter(([name, value]) => value !== form[name])));
  }
  function submit(event) {
    event.preventDefault();
    updating.run(async () => {
      const asked = { stop_first: stopsFirst };
      await startUpdate(model, { ...body(), ...asked, replace: true }, { ...edits, ...asked });
      onClose();
    });
  }
  const labels = dropped.map((name) => `“${launchLabels()[name]}”`).join(", ");
  return html`
    <${Dialog} title=${t("Update {name}", { name: model.id })} kind="large" onClose=${onClose}>
      <form onSubmit=${submit}>
        <div class="launch">
          <${LaunchFields} form=${form} blamed=${blamed} catalogue=${catalogue.data} name=${model.id} onChange=${change} />
          <${PlanPanel} plan=${plan} hasModel=${hasModel} onRemedy=${remedy}>
            <p class="muted">
              ${stopsFirst
                ? t("This plan leaves out the memory that an old replica frees. The server checks that the new one fits before it stops any. With one replica, requests wait meanwhile.")
                : t("Each new replica loads beside an old one, which answers until then. If it fails, the old one stays.")}
            </p>
          <//>
        </div>
        <footer>
          ${!plan.stale && plan.data?.short_bytes > 0 && !stopsFirst && html`
            <${Notice} tone="warning" text=${t("Beside the old replicas it is {size} short. To try it in their place, tick “{label}”.", {
              size: size(plan.data.short_bytes),
              label: stopFirstLabel(),
            })} />
          `}
          ${labels && html`<${Notice} text=${t("Cleared, as they were for the old checkpoint: {labels}.", { labels })} />`}
          <${Failure} error=${updating.error} reword=${inLaunchTerms} />
          <${Check} label=${stopFirstLabel()} checked=${stopsFirst} onChange=${(value) => change({ stop_first: value })} />
          <${Button} onClick=${onClose}>${t("Cancel")}<//>
          <${Button} kind="primary" type="submit" disabled=${updating.busy}>${t("Update")}<//>
        </footer>
      </form>
    <//>
  `;
}
