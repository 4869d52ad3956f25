// A key's limits: their fields, and how a listing shows them.

import { countOrText, moment } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { fieldOf, withLabels } from "../lib/terms.js";
import { html, useState } from "../lib/ui.js";
import { Button, Check, Dialog, Field } from "../parts/controls.js";
import { Failure } from "../parts/displays.js";
import { call } from "../server/api.js";
import { fleet } from "../server/fleet.js";
import { useAction } from "../server/requests.js";

const COUNTS = ["rpm", "tpm", "concurrency"];

/** By the API's names. */
export const limitLabels = () => ({
  rpm: t("Requests a minute"),
  tpm: t("Tokens a minute"),
  concurrency: t("Requests at once"),
  expires: t("Expires in"),
  models: t("Only these models"),
});

export const NO_LIMITS = { rpm: "", tpm: "", concurrency: "", expires: "", models: "" };

export const keyPath = ({ name }) => `v1/keys/${encodeURIComponent(name)}`;

export const inLimitTerms = (text, param) => withLabels(text, limitLabels(), param);

export const hasExpired = (key) => key.expires_at !== null && key.expires_at <= Date.now() / 1000;

const linesOf = (text) => text.split("\n").flatMap((line) => line.trim() || []);

/** Only the fields that differ from `before`. One that was emptied is null, which lifts its limit. */
export function limitsBody(form, before = NO_LIMITS) {
  function valueOf(name) {
    const typed = form[name].trim();
    if (!typed) return null;
    return COUNTS.includes(name) ? countOrText(typed) : name === "models" ? linesOf(typed) : typed.normalize("NFKC");
  }
  const changed = Object.keys(form).filter((name) => form[name] !== before[name]);
  return Object.fromEntries(changed.map((name) => [name, valueOf(name)]));
}

/** `expiry` has more properties for that field, and `children` follow it. An admin key cannot be kept to some models. */
export function LimitFields({ form, role, error, expiry, onChange, children }) {
  const { models } = useStore(fleet);
  const field = (name, rest) => html`
    <${Field} label=${limitLabels()[name]} value=${form[name]} aria-invalid=${fieldOf(error?.param, limitLabels()) === name}
      onChange=${(value) => onChange({ ...form, [name]: value })} ...${rest} />
  `;
  const chosen = linesOf(form.models);
  function toggle(name) {
    const names = chosen.includes(name) ? chosen.filter((own) => own !== name) : [...chosen, name];
    onChange({ ...form, models: names.join("\n") });
  }
  return html`
    <div class="fields">
      ${COUNTS.map((name) => field(name, { placeholder: t("No limit"), inputmode: "numeric" }))}
      ${field("expires", { placeholder: t("Never, or 30d"), suggestions: ["12h", "7d", "30d", "90d"], ...expiry })}
      ${children}
      ${role === "chat" && field("models", { wide: true, rows: 2, placeholder: t("Any model"), hint: t("One on each line.") })}
      ${role === "chat" && models?.length > 0 && html`
        <div class="actions wide" role="group" aria-label=${t("Running")}>
          ${models.map(({ id }) => html`
            <button type="button" class="variant" aria-pressed=${chosen.includes(id)} onClick=${() => toggle(id)}>${id}</button>
          `)}
        </div>
      `}
    </div>
  `;
}

export function LimitsDialog({ apiKey: key, isOwn, onSaved, onClose }) {
  const counts = Object.fromEntries(COUNTS.map((name) => [name, String(key[name] ?? "")]));
  const before = { ...NO_LIMITS, ...counts, models: key.models?.join("\n") ?? "" };
  const [form, setForm] = useState(before);
  const [isEndless, setEndless] = useState(false);
  const { run, busy, error, clearError } = useAction();
  const expiry = key.expires_at !== null && {
    placeholder: isEndless ? t("Never") : t("As now, or 30d"),
    hint: expiryText(key),
    ...(isEndless && { disabled: true, value: "" }),
  };
  function change(changed) {
    setForm(changed);
    clearError();
  }
  function save(event) {
    event.preventDefault();
    run(async () => {
      const body = limitsBody({ ...form, expires: form.expires.trim() }, before);
      if (isEndless) body.expires = null;
      if (Object.keys(body).length > 0) await call("PATCH", keyPath(key), { body });
      onSaved();
      onClose();
    });
  }
  return html`
    <${Dialog} title=${t("Limits of {name}", key)} onClose=${onClose}>
      <form onSubmit=${save}>
        <div class="dialog-body stack">
          ${isOwn && html`<p class="muted">${t("It is the key that you are signed in with.")}</p>`}
          <${LimitFields} form=${form} role=${key.role} error=${error} expiry=${expiry} onChange=${change}>
            ${expiry && html`<${Check} label=${t("Never expire")} checked=${isEndless} onChange=${setEndless} />`}
          <//>
        </div>
        <footer>
          <${Failure} error=${error} reword=${inLimitTerms} />
          <${Button} onClick=${onClose}>${t("Cancel")}<//>
          <${Button} kind="primary" type="submit" disabled=${busy}>${t("Save")}<//>
        </footer>
      </form>
    <//>
  `;
}

function expiryText(key) {
  const time = moment(key.expires_at);
  return hasExpired(key) ? t("Expired {time}", { time }) : t("Expires {time}", { time });
}

export function LimitTags({ apiKey: key }) {
  const texts = [
    key.rpm && t("{rpm} requests/min", key),
    key.tpm && t("{tpm} tokens/min", key),
    key.concurrency && t("{concurrency} at once", key),
    key.models && t("Only {names}", { names: key.models.join(", ") }),
  ].filter(Boolean);
  if (texts.length === 0 && key.expires_at === null) return html`<span class="muted">${t("No limit")}</span>`;
  return html`
    <div class="limits">
      ${texts.map((text) => html`<span class="tag">${text}</span>`)}
      ${key.expires_at !== null && html`<span class="tag ${hasExpired(key) ? "bad" : ""}">${expiryText(key)}</span>`}
    </div>
  `;
}
