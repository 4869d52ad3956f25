// The catalogue, with a card for each series and a button for each size.

import { t } from "../lib/i18n.js";
import { html, useState } from "../lib/ui.js";
import { Button, Check } from "../parts/controls.js";
import { Empty, Notice, PollFailure, Section, Waiting } from "../parts/displays.js";
import { Icon } from "../parts/icons.js";

export function Catalogue({ catalogue, error, onChoose }) {
  const [search, setSearch] = useState("");
  const [onlyDownloaded, setOnlyDownloaded] = useState(false);
  const words = search.toLowerCase().split(/\s+/);
  const matches = (entry) =>
    (entry.downloaded || !onlyDownloaded) &&
    words.every((word) => [entry.ref, entry.alias, entry.hub_id].join(" ").toLowerCase().includes(word));
  const series = Map.groupBy(catalogue?.models.filter(matches) ?? [], (entry) => entry.ref.split(":")[0]);
  // Those that are downloaded come first, then those that have an alias, which are the ones to start with.
  const rank = ([, entries]) => 2 * entries.some((own) => own.downloaded) + entries.some((own) => own.alias);
  const cards = [...series].sort((one, other) => rank(other) - rank(one));
  const filters = html`
    <div class="actions">
      <${Check} label=${t("Downloaded")} checked=${onlyDownloaded} onChange=${setOnlyDownloaded} />
      <label class="search">
        <${Icon} name="search" />
        <input type="search" aria-label=${t("Search the catalogue")} placeholder=${t("Search")} value=${search}
          onInput=${(event) => setSearch(event.target.value)} />
      </label>
    </div>
  `;
  return html`
    <${Section} title=${t("Catalogue")} aside=${filters}>
      <${PollFailure} error=${error} />
      ${catalogue?.problems.map((text) => html`<${Notice} tone="warning" text=${text} />`)}
      ${!catalogue && !error && html`<${Waiting} />`}
      <div class="catalogue">
        ${cards.map(([name, entries]) => html`
          <${Series} key=${name} name=${name} entries=${entries} onChoose=${onChoose} />
        `)}
      </div>
      ${catalogue && series.size === 0 && html`
        <div class="card">
          <${Empty} icon="search" title=${t("Nothing in the catalogue matches")}
            text=${t("You can also launch any hub id, or a folder on the server.")}>
            <${Button} onClick=${() => onChoose(search.trim())}>${t("Launch another model")}<//>
          <//>
        </div>
      `}
    <//>
  `;
}

function Series({ name, entries, onChoose }) {
  const variant = ({ ref, hub_id: hubId, downloaded }) => html`
    <button type="button" class="variant ${downloaded ? "downloaded" : ""}" onClick=${() => onChoose(ref)}
      aria-label=${t("Launch {name}", { name: ref })} title=${downloaded ? `${hubId} · ${t("Downloaded")}` : hubId}>
      ${downloaded && html`<${Icon} name="check" />`}${ref.split(":")[1] ?? t("default")}
    </button>
  `;
  return html`
    <div class="card series">
      <header><h3>${name}</h3><span class="muted">${entries[0].hub_id.split("/")[0]}</span></header>
      <div>${entries.map(variant)}</div>
    </div>
  `;
}
