// The Usage page: requests, tokens and images, by day, key and model.

import { count, date } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useState } from "../lib/ui.js";
import { Field, Switcher } from "../parts/controls.js";
import { Empty, Notice, PageHeader, PollFailure, Section, Waiting } from "../parts/displays.js";
import { get, session } from "../server/api.js";
import { usePoll } from "../server/requests.js";
import { DailyBars } from "./bars.js";
import { dayCount, daysAfter, measures, today, total, totalsBy } from "./totals.js";

const PERIODS = [7, 30, 90];
const MOST_DAYS = 1000; // a bar would be thinner than a pixel

const lastDays = (days) => ({ since: daysAfter(today(), 1 - days), until: today() });

export function UsagePage() {
  const isAdmin = useStore(session).role === "admin";
  const [view, setView] = useState({ days: "30", measure: "tokens", split: isAdmin ? "key" : "model", key: "", model: "" });
  const { since, until } = view.days ? lastDays(Number(view.days)) : view;
  const change = (changes) => setView({ ...view, since, until, ...changes });
  const isPeriod = dayCount(since, until) >= 1 && dayCount(since, until) <= MOST_DAYS;
  const usage = usePoll(
    async (signal) => (isPeriod ? (await get(`v1/usage?since=${since}&until=${until}`, signal)).data : null),
    15,
    [since, until],
  );
  const rows = usage.data?.filter((row) => ["key", "model"].every((name) => !view[name] || row[name] === view[name]));
  const groups = { ...(isAdmin && { key: t("Key") }), model: t("Model") };

  const field = (name, label, rest) => html`
    <${Field} label=${label} value=${view[name]} onChange=${(value) => change({ [name]: value })} ...${rest} />
  `;
  function filter([name, label]) {
    const names = new Set([...(usage.data ?? []).map((row) => row[name]), view[name]].filter(Boolean).sort());
    return field(name, label, { choices: [["", t("All")], ...[...names].map((own) => [own, own])] });
  }
  function content() {
    if (!isPeriod) {
      const text = t("Give a first day, and a last one that is up to {count} days later.", { count: MOST_DAYS - 1 });
      return html`<${Notice} tone="warning" text=${text} />`;
    }
    if (!rows) return !usage.error && html`<${Waiting} />`;
    if (rows.length === 0) {
      return html`
        <div class="card">
          <${Empty} icon="usage" title=${t("Nothing was used in these days")}
            text=${t("A request is counted here once it has ended.")} />
        </div>
      `;
    }
    const splitter = isAdmin && html`
      <${Switcher} label=${t("Split by")} value=${view.split} choices=${Object.entries(groups)}
        onChange=${(split) => change({ split })} />
    `;
    return html`
      <${Section} title=${t("By day")} aside=${splitter}>
        <${DailyBars} title=${measures()[view.measure]} rows=${rows} since=${since} until=${until}
          split=${view.split} measure=${view.measure} />
      <//>
      <${Totals} rows=${rows} groups=${{ ...groups, day: t("Day") }} measure=${view.measure} />
    `;
  }
  const periods = [...PERIODS.map((days) => [days, t("Last {count} days", { count: days })]), ["", t("Other dates")]];
  return html`
    <div class="page">
      <${PageHeader} title=${t("Usage")}
        text=${isAdmin ? t("What each key has used of each model. Days are in UTC.") : t("What your key has used. Days are in UTC.")} />
      <div class="filters">
        ${field("measure", t("Measure"), { choices: Object.entries(measures()) })}
        ${field("days", t("Period"), { choices: periods })}
        ${!view.days && [field("since", t("First day"), { type: "date" }), field("until", t("Last day"), { type: "date" })]}
        ${Object.entries(groups).map(filter)}
      </div>
      <${PollFailure} error=${usage.error} />
      ${content()}
    </div>
  `;
}

function Totals({ rows, groups, measure }) {
  const [by, setBy] = useState(Object.keys(groups)[0]);
  const lines = totalsBy(rows, by, measure);
  if (by === "day") lines.sort((one, other) => other.name.localeCompare(one.name));
  const line = (name, sums) => html`
    <tr>
      <th scope="row">${name}</th>
      ${Object.keys(measures()).map((own) => html`<td class="right">${count(sums[own])}</td>`)}
    </tr>
  `;
  return html`
    <${Section} title=${t("Totals")}
      aside=${html`<${Switcher} label=${t("Total by")} value=${by} choices=${Object.entries(groups)} onChange=${setBy} />`}>
      <div class="card totals">
        <div class="scrolls" tabindex="0">
          <table>
            <thead>
              <tr><th>${groups[by]}</th>${Object.values(measures()).map((name) => html`<th class="right">${name}</th>`)}</tr>
            </thead>
            <tbody>${lines.map((own) => line(by === "day" ? date(own.name) : own.name, own))}</tbody>
            ${lines.length > 1 && html`<tfoot>${line(t("All"), total(rows))}</tfoot>`}
          </table>
        </div>
      </div>
    <//>
  `;
}
