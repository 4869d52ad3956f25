// What the workers have downloaded, the disk that it takes, and deleting it.

import { size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useEffect, useState } from "../lib/ui.js";
import { Button, Confirm } from "../parts/controls.js";
import { Failure, Notice, PollFailure, Section } from "../parts/displays.js";
import { call, get } from "../server/api.js";
import { fleet, occupancy } from "../server/fleet.js";
import { useAction, usePoll } from "../server/requests.js";

export function Downloads({ onDeleted }) {
  const { data, error, refresh } = usePoll((signal) => get("v1/downloads", signal), 30);
  useEffect(refresh, [occupancy(useStore(fleet).models)]); // which changes what is in use
  const [doomed, setDoomed] = useState(null);
  const [target, setTarget] = useState(null);
  const [deleted, setDeleted] = useState(null);
  const deleting = useAction();
  const downloads = data?.downloads.toSorted((one, other) => other.size_bytes - one.size_bytes) ?? [];
  const silent = data?.unreachable ?? [];

  function remove() {
    setTarget(doomed.source);
    setDeleted(null);
    deleting.run(async () => {
      try {
        setDeleted(await call("DELETE", `v1/downloads?model=${encodeURIComponent(doomed.source)}`));
      } finally {
        refresh();
        onDeleted();
      }
    });
  }
  const row = (download) => html`
    <tr key=${download.source}>
      <th scope="row">${download.source}${download.partial && html`<span class="tag">${t("partial")}</span>`}</th>
      <td>${size(download.size_bytes)}</td>
      <td class="wraps">${download.workers.join(", ")}</td>
      <td class="wraps">
        ${download.used_by.length > 0 && t("In use by {names}", { names: download.used_by.join(", ") })}
      </td>
      <td class="right">
        <${Button} kind="quiet warning" disabled=${deleting.busy || download.used_by.length > 0}
          onClick=${() => setDoomed(download)}>
          ${deleting.busy && target === download.source ? t("Deleting…") : t("Delete")}
        <//>
      </td>
    </tr>
  `;
  if (downloads.length + silent.length === 0 && !error && !target) return null;
  const total = size(downloads.reduce((sum, own) => sum + own.size_bytes, 0));
  return html`
    <${Section} title=${t("Downloads")}
      aside=${downloads.length > 0 && html`<span class="muted">${t("{size} on disk", { size: total })}</span>`}>
      <${PollFailure} error=${error} />
      ${silent.length > 0 && html`
        <${Notice} tone="warning"
          text=${t("These workers did not answer, so their downloads are left out: {names}.", { names: silent.join(", ") })} />
      `}
      <${Failure} error=${deleting.error} onDismiss=${deleting.clearError} />
      ${deleted && html`<${Deleted} ...${deleted} onDismiss=${() => setDeleted(null)} />`}
      ${downloads.length > 0 && html`
        <div class="card listing">
          <table>
            <thead>
              <tr>${[t("Model"), t("Size"), t("Workers")].map((text) => html`<th>${text}</th>`)}<td /><td /></tr>
            </thead>
            <tbody>${downloads.map(row)}</tbody>
          </table>
        </div>
      `}
      ${doomed && html`
        <${Confirm} title=${t("Delete {source}?", doomed)} action=${t("Delete")} onConfirm=${remove}
          onClose=${() => setDoomed(null)}>
          ${t("Every revision of it ({size}) is deleted on {names}. Other programs that share the hub's cache lose it too. A launch downloads it again.", {
            size: size(doomed.size_bytes),
            names: doomed.workers.join(", "),
          })}
        <//>
      `}
    <//>
  `;
}

function Deleted({ source, freed_bytes: freed, unreachable, onDismiss }) {
  const done = t("Deleted {source}, which freed {size}.", { source, size: size(freed) });
  const left = t("Any copy on these workers is still there: {names}.", { names: unreachable.join(", ") });
  const [tone, text] = unreachable.length > 0 ? ["warning", `${done} ${left}`] : ["info", done];
  return html`<${Notice} tone=${tone} text=${text} onDismiss=${onDismiss} />`;
}
