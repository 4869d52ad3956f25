// Usage rows, summed over days, keys or models. A day is a date in UTC, as the server counts it.

import { t } from "../lib/i18n.js";

const DAY_MILLISECONDS = 86_400_000;
const COUNTS = ["requests", "prompt_tokens", "completion_tokens", "cached_tokens", "images"];

/** By the API's names, but for `tokens`: those of the prompt and the answer together. */
export const measures = () => ({
  requests: t("Requests"),
  tokens: t("All tokens"),
  prompt_tokens: t("Prompt tokens"),
  cached_tokens: t("Cached tokens"),
  completion_tokens: t("Answer tokens"),
  images: t("Images"),
});

export const today = () => dayAt(Date.now());

export const daysAfter = (day, count) => dayAt(Date.parse(day) + count * DAY_MILLISECONDS);

export const dayCount = (since, until) => (Date.parse(until) - Date.parse(since)) / DAY_MILLISECONDS + 1;

const dayAt = (milliseconds) => new Date(milliseconds).toISOString().slice(0, 10);

export function total(rows) {
  const sums = Object.fromEntries(COUNTS.map((name) => [name, rows.reduce((sum, row) => sum + row[name], 0)]));
  return { ...sums, tokens: sums.prompt_tokens + sums.completion_tokens };
}

/** For each value of `field`, its `name`, its `rows` and their sums. The largest in `measure` comes first. */
export function totalsBy(rows, field, measure) {
  return [...Map.groupBy(rows, (row) => row[field])]
    .map(([name, own]) => ({ name, rows: own, ...total(own) }))
    .sort((one, other) => other[measure] - one[measure]);
}
