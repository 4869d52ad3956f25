// The Cluster page: load, workers, crashes and keys.

import { Keys } from "../keys/list.js";
import { count, duration, rate } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html } from "../lib/ui.js";
import { Facts, PageHeader, PollFailure, Section } from "../parts/displays.js";
import { EventList } from "../parts/events.js";
import { get } from "../server/api.js";
import { usePoll } from "../server/requests.js";
import { Chart } from "./chart.js";
import { samples } from "./samples.js";
import { Workers } from "./workers.js";

export function ClusterPage({ metricsError }) {
  const workers = usePoll((signal) => get("v1/workers", signal), 2);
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
