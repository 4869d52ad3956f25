// A model's update, on its panel: how far it has come, cancelling it, and why it failed.

import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useEffect } from "../lib/ui.js";
import { Button } from "../parts/controls.js";
import { Failure, Notice } from "../parts/displays.js";
import { get, modelPath } from "../server/api.js";
import { useAction, usePoll } from "../server/requests.js";
import { cancelUpdate, followUpdate, forgetUpdate, updateOf, updates } from "../server/updates.js";
import { formOf } from "./launch-form.js";
import { inLaunchTerms } from "./options.js";
import { ProgressBar } from "./progress.js";

/** `onRetry` is given the fields that the failed update had changed. */
export function UpdateStatus({ model, onRetry }) {
  useStore(updates);
  const followed = updateOf(model);
  const isUnderWay = Boolean(model.update);
  useEffect(() => {
    if (isUnderWay && !followed) followUpdate(model, formOf(model.update)); // it was started elsewhere
  }, [isUnderWay]);
  return followed && html`<${Followed} key=${followed.at} model=${model} edits=${followed.edits} onRetry=${onRetry} />`;
}

function Followed({ model, edits, onRetry }) {
  const { update } = model;
  // Its errors are not shown: the list of models reports the same ones.
  const { data } = usePoll((signal) => get(modelPath(model.id, "/update"), signal), update ? 0.5 : 2, [!update]);
  const cancelling = useAction();
  const outcome = !update && data?.stage;
  useEffect(() => {
    if (outcome === "ready") forgetUpdate(model);
  }, [outcome]);

  if (outcome === "failed" && !cancelling.busy) {
    const needsRoom = data.error.includes("--stop-first") && !edits.stop_first;
    return html`
      <div class="update">
        <${Notice} tone="error" text=${inLaunchTerms(data.error)} onDismiss=${() => forgetUpdate(model)} />
        <div class="actions">
          <${Button} onClick=${() => onRetry(edits)}>${t("Change and retry")}<//>
          ${needsRoom && html`
            <${Button} onClick=${() => onRetry({ ...edits, stop_first: true })}>${t("Retry, stopping the old first")}<//>
          `}
        </div>
      </div>
    `;
  }
  if (!update && (!outcome || outcome === "ready")) return null;
  const isReverting = update?.is_reverting || cancelling.busy;
  const counts = update && { done: update.ready_replicas, total: update.replicas };
  return html`
    <div class="update" role="group" aria-label=${t("Update")}>
      ${update && html`
        <header>
          <p>
            <b>${isReverting ? t("Undoing the update to {source}", update) : t("Updating to {source}", update)}</b>
            ${!isReverting && html`<span class="muted">${t("New replicas ready: {done} of {total}", counts)}</span>`}
          </p>
          <${Button} disabled=${isReverting} onClick=${() => cancelling.run(() => cancelUpdate(model))}>
            ${t("Cancel the update")}
          <//>
        </header>
      `}
      <${ProgressBar} progress=${["ready", "failed"].includes(data?.stage) ? null : data} />
      <${Failure} error=${cancelling.error} reword=${inLaunchTerms} onDismiss=${cancelling.clearError} />
    </div>
  `;
}
