// The workers, their devices, and draining them.

import { size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { withLabels } from "../lib/terms.js";
import { html, useState } from "../lib/ui.js";
import { Button, Confirm } from "../parts/controls.js";
import { Empty, Facts, Failure, MemoryBar, Notice, PollFailure, Section, Waiting } from "../parts/displays.js";
import { call, get } from "../server/api.js";
import { useAction, usePoll } from "../server/requests.js";

export function Workers({ workers }) {
  const devices = usePoll((signal) => get("v1/devices", signal), 5);
  const byWorker = Map.groupBy(devices.data ?? [], (device) => device.worker);
  const worker = (own) => html`
    <${Worker} key=${own.name} worker=${own} onChange=${workers.refresh}>
      ${byWorker.get(own.name)?.map((device) => html`<${Device} key=${device.name} device=${device} />`) ??
      (devices.data && html`
        <${Notice} tone="warning" text=${t("It has not reported its devices. If that lasts, read its log.")} />
      `)}
    <//>
  `;
  return html`
    <${Section} title=${t("Workers")}>
      <${PollFailure} error=${workers.error ?? devices.error} />
      ${workers.data?.map(worker) ?? (!workers.error && html`<${Waiting} />`)}
      ${workers.data?.length === 0 && html`
        <div class="card">
          <${Empty} icon="cluster" title=${t("No worker has joined")}
            text=${t("Start one with `vlplat worker --join URL --token T`. `vlplat token` prints the token.")} />
        </div>
      `}
    <//>
  `;
}

function Worker({ worker: { name, address, models, drained, drain_error: obstacle }, onChange, children }) {
  const [isConfirming, setConfirming] = useState(false);
  const { run, busy, error, clearError } = useAction();
  const ask = (method, query = "") =>
    run(async () => {
      await call(method, `v1/workers/${encodeURIComponent(name)}/drain${query}`);
      onChange();
    });
  const drain = () => ask("POST", "?wait=false");
  const undo = t("Undo the drain");
  const [tone, state] = obstacle ? ["bad", t("Not empty")] : models.length ? ["busy", t("Draining")] : ["", t("Drained")];
  return html`
    <article class="card worker" aria-label=${name}>
      <header>
        <div class="model-name">
          <h3>${name}</h3>
          <span role="status">${drained && html`<span class="status ${tone}">${state}</span>`}</span>
        </div>
        <${Facts} facts=${[[t("Address"), address], [t("Replicas"), models.length]]} />
        <div class="actions">
          ${obstacle && html`<${Button} disabled=${busy} onClick=${drain}>${t("Drain again")}<//>`}
          <${Button} disabled=${busy} onClick=${() => (drained ? ask("DELETE") : setConfirming(true))}>
            ${drained ? undo : t("Drain")}
          <//>
        </div>
      </header>
      <${Failure} error=${error} onDismiss=${clearError} />
      ${obstacle && html`<${Notice} tone="error" text=${withLabels(obstacle, { undo })} />`}
      ${drained && models.length === 0 && html`
        <${Notice} text=${t("It is empty, and can be stopped. It takes no replicas until the drain is undone.")} />
      `}
      ${children}
      ${isConfirming && html`
        <${Confirm} title=${t("Drain {name}?", { name })} action=${t("Drain")} kind="primary" refusal=${t("Cancel")}
          onConfirm=${drain} onClose=${() => setConfirming(false)}>
          ${t("Each of its replicas stops once a replacement is ready on another worker. It takes no new ones until you undo this.")}
        <//>
      `}
    </article>
  `;
}

function Device({ device: { name, label, total_bytes: total, free_bytes: free, models } }) {
  const held = Object.entries(models).map(([model, bytes], index) => ({
    name: model,
    bytes,
    colour: `hue-${index % 5}`,
  }));
  const other = total - free - held.reduce((sum, part) => sum + part.bytes, 0);
  const parts = [
    ...held,
    { name: t("Other programs"), bytes: other, colour: "hue-other" },
    { name: t("Free"), bytes: free, colour: "hue-free" },
  ];
  return html`
    <div class="device">
      <header><b>${name}</b><span class="muted">${label}</span><span>${size(total)}</span></header>
      <${MemoryBar} parts=${parts} />
    </div>
  `;
}
