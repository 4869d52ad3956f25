// The Models page: what runs, and what could.

import { t } from "../lib/i18n.js";
import { modelLink } from "../lib/route.js";
import { useStore } from "../lib/store.js";
import { html, useState } from "../lib/ui.js";
import { Button } from "../parts/controls.js";
import { Empty, Failure, Notice, PageHeader, Section, Status, Waiting } from "../parts/displays.js";
import { get } from "../server/api.js";
import { applying } from "../server/deployments.js";
import { failureOf, fleet, forgetLaunch } from "../server/fleet.js";
import { useAction, usePoll } from "../server/requests.js";
import { ApplyDialog, ApplyStatus, NO_FILE, saveExport } from "./apply.js";
import { ModelCard } from "./card.js";
import { Catalogue } from "./catalogue.js";
import { Downloads } from "./downloads.js";
import { LaunchDialog } from "./launch.js";
import { inLaunchTerms } from "./options.js";

export function ModelsPage() {
  const { models, launches } = useStore(fleet);
  const failures = launches.filter(failureOf).map((own) => ({ ...own, message: failureOf(own) }));
  const catalogue = usePoll((signal) => get("v1/catalogue", signal), 15);
  const [form, setForm] = useState(null);
  const [file, setFile] = useState(null);
  const exporting = useAction();
  const { request, result, error } = useStore(applying);
  const isApplying = Boolean(request && !result && !error);
  const choose = (ref) => setForm({ model_name: ref });
  const starters = catalogue.data?.models.filter((entry) => entry.alias) ?? [];
  const nothing = html`
    <div class="card">
      <${Empty} icon="models" title=${t("Nothing is running")}
        text=${t("Start with one of these small models, or choose from the catalogue. You see whether it fits before its weights are downloaded.")}>
        ${starters.map(({ alias }) => html`<${Button} onClick=${() => choose(alias)}>${alias}<//>`)}
      <//>
    </div>
  `;
  return html`
    <div class="page">
      <${PageHeader} title=${t("Models")} text=${t("Launch vision-language models, and look after those that run.")}>
        <div class="actions">
          <${Button} title=${t("Save the launched models as a YAML file")} onClick=${() => exporting.run(saveExport)}>
            ${t("Export")}
          <//>
          <${Button} disabled=${isApplying} onClick=${() => setFile(NO_FILE)}>${t("Apply a file")}<//>
          <${Button} kind="primary" icon="plus" onClick=${() => choose("")}>${t("Launch a model")}<//>
        </div>
      <//>
      <${Section} title=${t("Running")}>
        <${Failure} error=${exporting.error} onDismiss=${exporting.clearError} />
        <${ApplyStatus} onRetry=${setFile} />
        ${failures.map((failure) => html`<${FailedLaunch} key=${failure.name} ...${failure} onRetry=${setForm} />`)}
        ${models?.map((model) => html`<${ModelCard} key=${model.id} model=${model} />`) ?? html`<${Waiting} />`}
        ${models?.length === 0 && failures.length === 0 && nothing}
      <//>
      <${Downloads} onDeleted=${catalogue.refresh} />
      <${Catalogue} catalogue=${catalogue.data} error=${catalogue.error} onChoose=${choose} />
      ${form && html`<${LaunchDialog} start=${form} catalogue=${catalogue.data} onClose=${() => setForm(null)} />`}
      ${file && html`<${ApplyDialog} start=${file} onClose=${() => setFile(null)} />`}
    </div>
  `;
}

function FailedLaunch({ name, message, form, onRetry }) {
  return html`
    <article class="card model" aria-label=${name}>
      <header>
        <div class="model-name"><h3>${name}</h3><${Status} status="ERROR" /></div>
        <div class="actions">
          ${form && html`<${Button} onClick=${() => onRetry(form)}>${t("Change and retry")}<//>`}
          <a class="button" href=${modelLink(name)}>${t("Events and log")}</a>
          <${Button} kind="quiet" icon="close" label=${t("Dismiss")} onClick=${() => forgetLaunch(name)} />
        </div>
      </header>
      <${Notice} tone="error" text=${inLaunchTerms(message)} />
    </article>
  `;
}
