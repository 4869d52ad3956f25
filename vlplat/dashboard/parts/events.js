// What has happened to a model, and how a replica ended.

import { moment } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { modelLink } from "../lib/route.js";
import { html } from "../lib/ui.js";
import { inLaunchTerms } from "../models/options.js";
import { Message } from "./displays.js";

export const shortId = (replicaId) => replicaId.slice(0, 6); // as the log has it

/** Newest first. Those that have a `model` link to it. */
export function EventList({ events }) {
  const key = (event) => `${event.event_ts} ${event.replica_id}`;
  return html`
    <ol class="card events">${events.map((event) => html`<${Event} key=${key(event)} event=${event} />`)}</ol>
  `;
}

function Event({ event }) {
  const { exit, model } = event;
  const where = [event.replica_id && t("replica {id}", { id: shortId(event.replica_id) }), event.worker];
  const lastWords = event.event_type === "ERROR" && [exit?.log, exit?.stacks].filter(Boolean).join("\n\n");
  return html`
    <li class=${event.event_type.toLowerCase()}>
      <div class="event-head">
        ${model && html`<a href=${modelLink(model)}>${model}</a>`}
        ${causeOf(exit) && html`<span class="tag bad">${causeOf(exit)}</span>`}
        ${exit?.cause === "crash" && html`<span class="tag">${exit.signal ?? t("exit code {code}", exit)}</span>`}
        <span class="muted">${[moment(event.event_ts), ...where].filter(Boolean).join(" · ")}</span>
      </div>
      <p><${Message} text=${inLaunchTerms(event.event_content)} /></p>
      ${lastWords && html`
        <details><summary>${t("Its last output")}</summary><pre class="log" tabindex="0">${lastWords}</pre></details>
      `}
    </li>
  `;
}

function causeOf(exit) {
  if (exit?.out_of_memory) return t("Out of memory");
  return { crash: t("Crashed"), hang: t("Hung"), memory: t("Outgrew its plan"), refused: t("Refused") }[exit?.cause];
}
