// A line chart of the last minutes.

import { t } from "../lib/i18n.js";
import { html, useState } from "../lib/ui.js";
import { SAMPLE_SECONDS, WINDOW_SECONDS } from "./samples.js";

const LONGEST_GAP = 6 * SAMPLE_SECONDS; // a hidden tab samples less often

/** Each of `lines` has a `field` of the points, a `name` and a `colour`. The scale reaches at least `least`. */
export function Chart({ title, points, lines, format, least }) {
  const [pointedAt, setPointedAt] = useState(null); // from 0 to 100, across
  const end = points.at(-1)?.time ?? 0;
  const x = (point) => 100 * (1 - (end - point.time) / WINDOW_SECONDS);
  const top = roundUp(Math.max(least, ...lines.flatMap(({ field }) => points.map((point) => point[field]))));
  const nearest = (best, point) => (Math.abs(x(point) - pointedAt) < Math.abs(x(best) - pointedAt) ? point : best);
  const pointed = pointedAt !== null && points.length > 0 && points.reduce(nearest);

  function reading({ field, name, colour }) {
    const point = pointed || points.findLast((own) => own[field] !== null);
    const value = point && point[field] !== null ? format(point[field]) : "–";
    return html`<span>${lines.length > 1 && html`<i class=${colour} />`}<b>${value}</b><small>${name}</small></span>`;
  }
  function draw({ field, colour }) {
    return runs(points, field).map((run) => {
      const path = run.map((point) => `${x(point)},${100 * (1 - point[field] / top)}`).join("L");
      return html`
        <path class="area ${colour}" d="M${x(run[0])},100L${path}V100z" />
        <path class="line ${colour} ${run.length === 1 ? "dot" : ""}" d="M${path}h0" />
      `;
    });
  }
  function point(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    setPointedAt((100 * (event.clientX - left)) / width);
  }
  return html`
    <figure class="card chart" aria-label=${title}>
      <figcaption><h3>${title}</h3><p>${lines.map(reading)}</p></figcaption>
      <div class="scale" aria-hidden="true">
        <span>${format(top)}</span><span>${format(top / 2)}</span><span>0</span>
      </div>
      <svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true"
        onPointerMove=${point} onPointerLeave=${() => setPointedAt(null)}>
        <path class="grid" d="M0,0H100M0,50H100M0,100H100" />
        ${lines.map(draw)}
        ${pointed && html`<path class="cursor" d="M${x(pointed)},0V100" />`}
      </svg>
      <div class="times" aria-hidden="true">
        <span>${t("{count} minutes ago", { count: WINDOW_SECONDS / 60 })}</span><span>${t("now")}</span>
      </div>
    </figure>
  `;
}

/** The stretches that have values, so that no line crosses a time when nothing was measured. */
function runs(points, field) {
  const found = [];
  points.forEach((point, index) => {
    if (point[field] === null) return;
    const before = points[index - 1];
    if (!before || before[field] === null || point.time - before.time > LONGEST_GAP) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

export function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
