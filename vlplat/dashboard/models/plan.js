// A memory plan, as a bar for each device.

import { count, inTokens, modulesByDevice, size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Button } from "../parts/controls.js";
import { Empty, Facts, Failure, MemoryBar, Notice, Waiting } from "../parts/displays.js";
import { inLaunchTerms, remedyText } from "./options.js";

export function PlanPanel({ plan: { data, error, stale }, hasModel, onRemedy, children }) {
  function content() {
    if (!hasModel) {
      return html`
        <${Empty} icon="models" title=${t("Choose a model")}
          text=${t("Its memory plan appears here, and follows the options.")} />
      `;
    }
    if (data) return html`<${Plan} plan=${data} stale=${stale} onRemedy=${onRemedy} />`;
    if (stale) return html`<${Waiting} text=${t("Reading the model's config. The first time takes some seconds.")} />`;
    return html`<${Failure} error=${error} reword=${inLaunchTerms} />`;
  }
  return html`
    <section class="plan" aria-label=${t("Memory plan")} aria-busy=${hasModel && stale}>
      <header>
        <h3>${t("Memory plan")}</h3>
        <span role="status">
          ${data && (stale ? html`<span class="spinner" />` : html`<${Verdict} plan=${data} />`)}
        </span>
      </header>
      ${children}
      ${content()}
    </section>
  `;
}

export function Verdict({ plan: { fits, short_bytes: short } }) {
  const refusal = short ? t("{size} short", { size: size(short) }) : t("Not with these options");
  return html`<span class="status ${fits ? "good" : "bad"}">${fits ? t("It fits") : refusal}</span>`;
}

/** The refusal without its own list of remedies, which is indented under a heading. They get buttons here. */
export const summaryOf = ({ refusal }) => refusal.replace(/\n.*(\n .*)+$/, "");

const narrowCaches = ({ devices }) =>
  devices.filter((use) => use.kv_cache_dtype && use.kv_cache_dtype !== use.dtype).map((use) => use.kv_cache_dtype);

function Plan({ plan, stale, onRemedy }) {
  const facts = [
    [t("Backend"), plan.backend],
    [t("Precision"), plan.dtype],
    [t("Ranks"), plan.ranks.length || null],
    [t("Context"), count(plan.context_length)],
    [t("KV cache"), [inTokens(plan.kv_cache_tokens), ...narrowCaches(plan)].join(" · ")],
    [t("Largest image"), inTokens(plan.image_tokens)],
    [t("Requests at once"), count(plan.concurrent_requests)],
  ];
  return html`
    <div class="plan-body">
      <${DeviceUses} plan=${plan} />
      ${plan.fits
        ? html`<${Facts} facts=${facts} />`
        : html`<${Notice} tone="error" text=${inLaunchTerms(summaryOf(plan))} />`}
      ${plan.remedies.length > 0 && html`
        <h4>${t("Each of these would fit")}</h4>
        <ul class="remedies">
          ${plan.remedies.map((remedy) => html`
            <li>
              <span>${remedyText(remedy)}</span>
              ${!remedy.assume && html`
                <${Button} disabled=${stale} onClick=${() => onRemedy(remedy)}>${t("Apply")}<//>
              `}
            </li>
          `)}
        </ul>
      `}
      ${plan.notices.map((text) => html`<${Notice} text=${inLaunchTerms(text)} />`)}
    </div>
  `;
}

/** With `isRunning`, what was free at the launch is left out, as it is no longer true. */
export function DeviceUses({ plan, deviceMap = plan.device_map, isRunning }) {
  const modules = new Map(modulesByDevice(deviceMap));
  return plan.devices.map((use) => {
    const free = Math.max(0, use.free_bytes);
    const parts = [
      { name: t("Weights"), bytes: use.weights_bytes, colour: "hue-0" },
      { name: t("KV cache"), bytes: use.kv_cache_bytes, colour: "hue-1" },
      { name: t("Vision peak"), bytes: use.vision_peak_bytes, colour: "hue-2" },
      { name: t("Working"), bytes: use.working_bytes, colour: "hue-3" },
      { name: t("Headroom"), bytes: isRunning ? 0 : use.headroom_bytes, colour: "hue-free" },
    ];
    const used = size(use.used_bytes);
    const rank = new Set(plan.ranks).size > 1 ? plan.ranks.indexOf(use.name) : -1;
    return html`
      <div class="device" key=${use.name}>
        <header>
          <b>${use.name}${rank >= 0 && ` · ${t("rank {rank}", { rank })}`}</b>
          <span class="muted mono">${modules.get(use.name) ?? t("the process and its images")}</span>
          <span>${isRunning ? used : t("{used} of {free} free", { used, free: size(free) })}</span>
        </header>
        <${MemoryBar} parts=${parts} limit=${use.headroom_bytes < 0 ? free : undefined} />
      </div>
    `;
  });
}
