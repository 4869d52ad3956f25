// One launched model: its state, its progress, and scaling, updating or ending it.

import { count } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { modelLink } from "../lib/route.js";
import { useStore } from "../lib/store.js";
import { html, useEffect, useLayoutEffect, useState } from "../lib/ui.js";
import { Button, Confirm } from "../parts/controls.js";
import { Facts, Failure, Notice, Status } from "../parts/displays.js";
import { Icon } from "../parts/icons.js";
import { chooseModel } from "../playground/conversation.js";
import { call, get, modelPath } from "../server/api.js";
import { canAnswer, canChat, fleet, isComing, occupancy, refreshFleet, terminate } from "../server/fleet.js";
import { useAction, usePoll } from "../server/requests.js";
import { inLaunchTerms } from "./options.js";
import { ProgressBar } from "./progress.js";
import { UpdateStatus } from "./update.js";
import { UpdateDialog } from "./update-form.js";

const REFUSAL_SECONDS = 30;

export function ModelCard({ model, onItsPage }) {
  const [scaling, ending] = [useAction(), useAction()];
  const [asked, setAsked] = useState(null);
  const [isConfirming, setConfirming] = useState(false);
  const [edits, setEdits] = useState(null); // of the update dialog, while it is open
  const wanted = scaling.busy ? asked : model.replicas;
  const status = ending.busy ? "TERMINATING" : model.status;
  const isUp = canAnswer({ status });
  const canScale = isUp && !model.update;
  const wasReady = isUp || model.was_ready;
  const isFirstLoad = isComing(model) && !wasReady;

  // A refusal is about the cluster as it then was. The model's events keep it.
  const now = occupancy(useStore(fleet).models);
  useLayoutEffect(() => {
    scaling.clearError();
    ending.clearError();
  }, [now]);
  useEffect(() => {
    const timer = scaling.error && setTimeout(scaling.clearError, REFUSAL_SECONDS * 1000);
    return () => clearTimeout(timer);
  }, [scaling.error]);

  function scale(replicas) {
    setAsked(replicas);
    scaling.run(async (signal) => {
      try {
        await call("PATCH", modelPath(model.id), { body: { replicas }, signal });
      } finally {
        await refreshFleet(); // a refusal changes the number wanted too
      }
    });
  }
  const end = () => ending.run(() => terminate(model.id));

  const facts = [
    [t("Family"), model.family],
    [t("Backend"), model.backend],
    [t("Precision"), model.dtype],
    [t("Devices"), [...new Set(Object.values(model.device_map).flatMap((own) => own.split(",")))].join(", ")],
    [t("Ranks"), model.ranks.length || null],
    [t("Context"), model.context_length && count(model.context_length)],
  ];
  return html`
    <article class="card model" aria-label=${model.id}>
      <header>
        <div class="model-name"><h3>${model.id}</h3><${Status} status=${status} /><p>${model.source}${model.commit && ` @ ${model.commit.slice(0, 7)}`}</p></div>
        <div class="actions">
          ${isUp && canChat(model) && html`
            <a class="button" href="#/playground" onClick=${() => chooseModel(0, model.id)}>
              <${Icon} name="playground" />${t("Chat")}
            </a>
          `}
          ${!onItsPage && html`<a class="button" href=${modelLink(model.id)}>${t("Details")}</a>`}
          ${wasReady && html`
            <${Button} disabled=${status === "TERMINATING" || Boolean(model.update)} onClick=${() => setEdits({})}>
              ${t("Update")}
            <//>
          `}
          <${Button} kind="warning" disabled=${status === "TERMINATING"}
            onClick=${isFirstLoad ? end : () => setConfirming(true)}>
            ${isFirstLoad ? t("Cancel") : t("Terminate")}
          <//>
        </div>
      </header>
      ${wasReady && html`
        <div class="model-facts">
          <${Facts} facts=${facts} />
          <div class="stepper" role="group" aria-label=${t("Replicas")}>
            <span class="muted">${t("Replicas")}</span>
            <${Button} icon="minus" label=${t("One replica fewer")} disabled=${!canScale || wanted < 2}
              onClick=${() => scale(wanted - 1)} />
            <output title=${t("Ready, of those wanted")}>${`${model.ready_replicas} / ${wanted}`}</output>
            <${Button} icon="plus" label=${t("One replica more")} disabled=${!canScale}
              onClick=${() => scale(wanted + 1)} />
          </div>
        </div>
      `}
      ${status !== "TERMINATING" && html`<${UpdateStatus} model=${model} onRetry=${setEdits} />`}
      ${isComing(model) && !model.update && !ending.busy && html`<${LaunchProgress} name=${model.id} />`}
      ${model.error && html`<${Notice} tone="error" text=${inLaunchTerms(model.error)} />`}
      ${(ending.busy ? [] : [scaling, ending]).map(({ error, clearError }) => html`
        <${Failure} error=${error} reword=${inLaunchTerms} onDismiss=${clearError} />
      `)}
      ${model.notices.map((text) => html`<${Notice} text=${inLaunchTerms(text)} />`)}
      ${edits && html`<${UpdateDialog} model=${model} start=${edits} onClose=${() => setEdits(null)} />`}
      ${isConfirming && html`
        <${Confirm} title=${t("Terminate {name}?", { name: model.id })} action=${t("Terminate")}
          onConfirm=${end} onClose=${() => setConfirming(false)}>
          ${t("Its open requests finish first, and then its memory is freed. Its downloaded files are kept.")}
        <//>
      `}
    </article>
  `;
}

// Its errors are not shown: the list of models reports the same ones, and a cancelled launch is a 404.
function LaunchProgress({ name }) {
  const { data } = usePoll((signal) => get(modelPath(name, "/progress"), signal), 0.5, [name]);
  return html`<${ProgressBar} progress=${data} />`;
}
