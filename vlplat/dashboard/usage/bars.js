// A bar for each day, stacked by key or by model.

import { roundUp } from "../cluster/chart.js";
import { compact, count, date } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { html, useMemo, useState } from "../lib/ui.js";
import { dayCount, daysAfter, totalsBy } from "./totals.js";

const HUES = 5;

/** The legend reads out the day that the pointer or the arrow keys are on, or else the whole period. */
export function DailyBars({ title, rows, since, until, split, measure }) {
  const [pointedAt, setPointedAt] = useState(null);
  const days = Array.from({ length: dayCount(since, until) }, (_, index) => daysAfter(since, index));
  const series = useMemo(() => seriesOf(rows, split, measure), [rows, split, measure]);
  const on = (day, own) => (day ? (own.byDay.get(day) ?? 0) : own.sum);
  const sumOn = (day, some = series) => some.reduce((sum, own) => sum + on(day, own), 0);
  const top = roundUp(Math.max(2, ...days.map((day) => sumOn(day))));
  const pointed = days[pointedAt];
  const moveTo = (index) => setPointedAt(Math.max(0, Math.min(days.length - 1, index)));

  function draw(own, place) {
    const y = (value) => 100 * (1 - value / top);
    const bar = (day, index) =>
      on(day, own) > 0
        ? `M${index + 0.12},${y(sumOn(day, series.slice(0, place)))}h0.76v${(-100 * on(day, own)) / top}h-0.76z`
        : "";
    return html`<path class="bars ${own.colour}" d=${days.map(bar).join("")} />`;
  }
  function point(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    moveTo(Math.floor((days.length * (event.clientX - left)) / width));
  }
  function press(event) {
    const from = pointedAt ?? days.length;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: days.length }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    moveTo(to);
  }
  return html`
    <figure class="card chart daily" aria-label=${title}>
      <figcaption>
        <h3>${title}</h3>
        <p aria-live="polite">
          <span><b>${count(sumOn(pointed))}</b><small>${pointed ? date(pointed) : t("in all")}</small></span>
        </p>
      </figcaption>
      <div class="scale" aria-hidden="true">
        <span>${compact(top)}</span><span>${compact(top / 2)}</span><span>0</span>
      </div>
      <svg viewBox="0 0 ${days.length} 100" preserveAspectRatio="none" tabindex="0" role="application"
        aria-label=${t("The left and right arrows choose a day.")} onKeyDown=${press} onBlur=${() => setPointedAt(null)}
        onPointerDown=${point} onPointerMove=${point}
        onPointerLeave=${(event) => event.pointerType === "touch" || setPointedAt(null)}>
        ${pointed && html`<path class="chosen" d="M${pointedAt},0h1V100h-1z" />`}
        <path class="grid" d=${[0, 50, 100].map((y) => `M0,${y}H${days.length}`).join("")} />
        ${series.map(draw)}
      </svg>
      <div class="times" aria-hidden="true"><span>${date(since)}</span><span>${date(until)}</span></div>
      <ul class="legend">
        ${series.map((own) => html`
          <li><i class=${own.colour} /><span>${own.name ?? t("{count} others", own)}</span><b>${count(on(pointed, own))}</b></li>
        `)}
      </ul>
    </figure>
  `;
}

/** The largest have a colour each, and the rest share one. */
function seriesOf(rows, split, measure) {
  const groups = totalsBy(rows, split, measure).filter((group) => group[measure] > 0);
  const named = groups.length > HUES + 1 ? groups.slice(0, HUES) : groups;
  const rest = groups.slice(named.length);
  const others = rest.length > 0 ? [{ count: rest.length, rows: rest.flatMap((group) => group.rows) }] : [];
  return [...named, ...others].map((own, index) => {
    const byDay = totalsBy(own.rows, "day", measure);
    return {
      name: own.name,
      count: own.count,
      colour: `hue-${index < HUES ? index : "other"}`,
      byDay: new Map(byDay.map((day) => [day.name, day[measure]])),
      sum: byDay.reduce((sum, day) => sum + day[measure], 0),
    };
  });
}
