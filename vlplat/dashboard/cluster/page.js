// The Cluster page: load, workers, crashes and keys.

import { Keys } from "../keys/list.js";
import { count, duration, rate, size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html } from "../lib/ui.js";
import { Empty, Facts, MemoryBar, Notice, PageHeader, PollFailure, Section, Waiting } from "../parts/displays.js";
import { EventList } from "../parts/events.js";
import { get } from "../server/api.js";
import { usePoll } from "../server/requests.js";
import { Chart } from "./chart.js";
import { samples } from "./samples.js";

export function ClusterPage({ metricsError }) {
  const workers = usePoll((signal) => get("v1/workers", signal), 5);
  return html`
    <div class="page">
      <${PageHeader} title=${t("Cluster")} text=${t("The machines, their load, and who may use them.")} />
      <${Load} workers=${workers.data} error=${metricsError} />
      <${Workers} workers=${workers} />
      <${Crashes} />
      <${Keys} />
    </div>
  `;
}

function Load({ workers, error }) {
  const { points, totals } = useStore(samples);
  const hits = totals?.promptTokens && `${Math.round((100 * totals.cachedTokens) / totals.promptTokens)}%`;
  const tiles = [
    [t("Workers"), workers && count(workers.length)],
    [t("Ready replicas"), totals && count(totals.replicas)],
    [t("Answers so far"), totals && count(totals.answers)],
    [t("Prompt tokens from the cache"), hits],
  ].map(([name, value]) => [name, value || "–"]);
  const line = (field, name, hue) => ({ field, name, colour: `hue-${hue}` });
  return html`
    <div class="tiles"><${Facts} facts=${tiles} /></div>
    <${Section} title=${t("Load")}
      aside=${html`<span class="muted">${t("Of the requests through this gateway")}</span>`}>
      <${PollFailure} error=${error} />
      <div class="charts">
        <${Chart} title=${t("Throughput")} points=${points} format=${rate} least=${10}
          lines=${[line("throughput", t("tokens/s"), 0)]} />
        <${Chart} title=${t("Queue")} points=${points} format=${count} least=${4}
          lines=${[line("open", t("open"), 1), line("waiting", t("waiting"), 3)]} />
        <${Chart} title=${t("Time to first token")} points=${points} format=${duration} least=${0.1}
          lines=${[line("firstToken", t("mean"), 2)]} />
        <${Chart} title=${t("Time between tokens")} points=${points} format=${duration} least=${0.01}
          lines=${[line("nextToken", t("mean"), 4)]} />
      </div>
    <//>
  `;
}

function Workers({ workers }) {
  const devices = usePoll((signal) => get("v1/devices", signal), 5);
  const byWorker = Map.groupBy(devices.data ?? [], (device) => device.worker);
  const worker = ({ name, address, models }) => html`
    <article class="card worker" key=${name} aria-label=${name}>
      <header>
        <h3>${name}</h3>
        <${Facts} facts=${[[t("Address"), address], [t("Replicas"), models.length]]} />
      </header>
      ${byWorker.get(name)?.map((device) => html`<${Device} key=${device.name} device=${device} />`) ??
      (devices.data && html`
        <${Notice} tone="warning" text=${t("It has not reported its devices. If that lasts, read its log.")} />
      `)}
    </article>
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

function Crashes() {
  const { data, error } = usePoll((signal) => get("v1/crashes", signal), 5);
  return html`
    <${Section} title=${t("Recent crashes")}>
      <${PollFailure} error=${error} />
      ${data?.length > 0 && html`<${EventList} events=${data} />`}
      ${data?.length === 0 && html`
        <p class="card calm">${t("None. A replica that dies is started again, and its cause is shown here.")}</p>
      `}
    <//>
  `;
}
