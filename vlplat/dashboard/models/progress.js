// How far a launch or an update has come.

import { size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";

export function ProgressBar({ progress: data }) {
  const { stage = "pending", progress = 0, downloaded_bytes: done, total_bytes: total } = data ?? {};
  const text = {
    pending: t("Preparing"),
    downloading: t("Downloading"),
    loading: t("Loading the weights"),
    "warming up": t("Warming up"),
    draining: t("Waiting for open requests to finish"),
    ready: t("Ready"),
    failed: t("Failed"),
  }[stage];
  const isDownloading = stage === "downloading" && total > 0;
  const percent = Math.floor(100 * (isDownloading ? done / total : progress));
  const bytes = isDownloading ? `${t("{done} of {total}", { done: size(done), total: size(total) })} · ` : "";
  return html`
    <div class="progress">
      <p>
        <span><span class="spinner" />${text}</span>
        <span class="muted">
          ${stage !== "draining" && `${bytes}${percent}%`}
        </span>
      </p>
      <div class="track" role="progressbar" aria-label=${text} aria-valuenow=${percent}>
        <i style=${{ width: `${percent}%` }} />
      </div>
    </div>
  `;
}
