// Exporting the deployments, and applying a file of them once its changes have been shown.

import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { withLabels } from "../lib/terms.js";
import { html, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Button, Check, Dialog, Field } from "../parts/controls.js";
import { Failure, Notice, Waiting } from "../parts/displays.js";
import { applyFile, applying, dryRun, exportText, forgetApplying, readText } from "../server/deployments.js";
import { useAction } from "../server/requests.js";
import { stopFirstLabel } from "./options.js";

export const NO_FILE = { text: "", prune: false, stop_first: false };

const labels = () => ({ prune: t("Terminate models that it does not name"), stop_first: stopFirstLabel() });

// Not in the launch form's terms, since the file has the API's names.
const inApplyTerms = (text) => withLabels(text, labels());

export async function saveExport() {
  const href = URL.createObjectURL(new Blob([await exportText()], { type: "application/yaml" }));
  Object.assign(document.createElement("a"), { href, download: "deployments.yaml" }).click();
  URL.revokeObjectURL(href);
}

export function ApplyDialog({ start, onClose }) {
  const [request, setRequest] = useState(start);
  const [shown, setShown] = useState(null); // a dry run, with the request that it is of
  const { run, busy, error, clearError } = useAction();
  const [picker, form] = [useRef(null), useRef(null)];
  const plan = shown?.request === request ? shown.plan : null;
  useLayoutEffect(() => {
    if (error?.code === "invalid_file") selectLine(form.current.elements.text, error.message);
  }, [error]);

  function change(changes) {
    setRequest((earlier) => ({ ...earlier, ...changes }));
    clearError();
  }
  const load = (read) => run(async () => change({ text: await read() }));
  function pick({ target }) {
    const [file] = target.files;
    target.value = ""; // so that the same file can be picked again, once it is mended
    if (file) load(() => readText(file));
  }
  function submit(event) {
    event.preventDefault();
    setShown(null);
    run(async (signal) => {
      // Once more before it is applied, or a model launched meanwhile could be terminated unseen.
      const now = await dryRun(request, signal);
      if (!form.current) return; // the dialog has been closed
      if (plan?.changes.length > 0 && now.diff === plan.diff) {
        applyFile(request);
        onClose();
      } else setShown({ request, plan: now, hasChanged: plan?.changes.length > 0 });
    });
  }
  const tick = (name) => html`
    <${Check} label=${labels()[name]} checked=${request[name]} disabled=${busy}
      onChange=${(value) => change({ [name]: value })} />
  `;
  const canApply = plan?.changes.length > 0;
  return html`
    <${Dialog} title=${t("Apply a file")} kind="large" onClose=${onClose}>
      <form onSubmit=${submit} ref=${form}>
        <div class="launch">
          <div class="fields">
            <div class="actions wide">
              <input type="file" hidden accept=".yaml,.yml,.json,.txt" ref=${picker} onChange=${pick} />
              <${Button} icon="file" autofocus onClick=${() => picker.current.click()}>${t("Choose a file")}<//>
              <${Button} disabled=${request.text.trim() !== ""} onClick=${() => load(exportText)}>
                ${t("Start from what runs")}
              <//>
            </div>
            <${Field} label="YAML" name="text" wide required rows="16" wrap="off" class="mono" value=${request.text}
              readonly=${busy} aria-invalid=${error?.code === "invalid_file"} onChange=${(text) => change({ text })}
              hint=${t("Paths are whole ones, on the server. A chat template or a device map is written out.")} />
            ${tick("prune")}${tick("stop_first")}
          </div>
          <section class="plan" aria-label=${t("Changes")} aria-live="polite">
            <header><h3>${t("Changes")}</h3></header>
            ${busy ? html`<${Waiting} text=${t("Checking…")} />` : plan ? html`<${Changes} ...${shown} />` : !error && html`
              <p class="muted">${t("Nothing is applied until its changes have been shown here.")}</p>
            `}
            <${Failure} error=${error} reword=${inApplyTerms} />
          </section>
        </div>
        <footer>
          <${Button} onClick=${onClose}>${t("Cancel")}<//>
          <${Button} kind=${plan?.changes.some(({ action }) => action === "terminate") ? "danger" : "primary"}
            type="submit" disabled=${busy}>${canApply ? t("Apply the changes") : t("Show the changes")}<//>
        </footer>
      </form>
    <//>
  `;
}

function Changes({ plan, hasChanged }) {
  const panel = useRef(null);
  useLayoutEffect(() => panel.current.scrollIntoView({ block: "nearest" }), []); // a narrow screen has it below
  const line = (text) => html`<span class=${{ "+": "added", "-": "removed" }[text[0]]}>${`${text}\n`}</span>`;
  return html`
    <div class="plan-body" ref=${panel}>
      ${hasChanged && html`
        <${Notice} tone="warning" text=${t("The models changed meanwhile, so nothing was applied. These are the changes now.")} />
      `}
      ${plan.changes.length > 0
        ? html`<pre class="log diff" tabindex="0">${plan.diff.trimEnd().split("\n").map(line)}</pre>`
        : html`<p>${t("Nothing to change.")}</p>`}
      ${plan.notices.map((text) => html`<${Notice} text=${inApplyTerms(text)} />`)}
    </div>
  `;
}

/** A mistake's message begins with its line's number, in either language. */
function selectLine(field, message) {
  const number = Number(/^\D{0,5}(\d+)/.exec(message)?.[1]);
  const lines = field.value.split("\n");
  if (!(number <= lines.length)) return;
  const end = lines.slice(0, number).join("\n").length;
  field.focus();
  field.setSelectionRange(end - lines[number - 1].length, end);
  field.scrollTop = (field.scrollHeight * (number - 1)) / lines.length - field.clientHeight / 2;
}

/** `onRetry` is given the request that failed. */
export function ApplyStatus({ onRetry }) {
  const { request, result, error } = useStore(applying);
  if (!request) return null;
  if (error) {
    return html`
      <${Notice} tone="error" text=${inApplyTerms(error.message)} onDismiss=${forgetApplying} />
      <div><${Button} onClick=${() => onRetry(request)}>${t("Change the file and retry")}<//></div>
    `;
  }
  if (!result) return html`<${Waiting} text=${t("Applying the file. The server goes on if you leave this page.")} />`;
  const names = result.changes.map((change) => change.name).join(", ");
  const text = names ? t("The file was applied, and changed {names}.", { names }) : t("Nothing to change.");
  return html`<${Notice} text=${text} onDismiss=${forgetApplying} />`;
}
