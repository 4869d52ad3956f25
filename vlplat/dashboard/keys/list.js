// Listing, making, limiting and revoking API keys.

import { moment } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useState } from "../lib/ui.js";
import { Button, Confirm, Field } from "../parts/controls.js";
import { Failure, Message, Notice, PollFailure, Section } from "../parts/displays.js";
import { dropSecret, showSecret } from "../parts/secrets.js";
import { call, get, session } from "../server/api.js";
import { connect, noticeKeyless, signIn } from "../server/auth.js";
import { useAction, usePoll } from "../server/requests.js";
import { hasExpired, inLimitTerms, keyPath, LimitFields, limitsBody, LimitsDialog, LimitTags, NO_LIMITS } from "./limits.js";

async function listKeys(signal) {
  const keys = await get("v1/keys", signal);
  if (keys.length === 0) await noticeKeyless(signal);
  return keys;
}

export function Keys() {
  const keys = usePoll(listKeys, 10);
  const { needsKey, key: ownKey } = useStore(session);
  const [name, setName] = useState("");
  const [role, setRole] = useState("chat");
  const [limits, setLimits] = useState(NO_LIMITS);
  const [showsLimits, setShowsLimits] = useState(false);
  const [edited, setEdited] = useState(null);
  const [doomed, setDoomed] = useState(null);
  const { run, busy, error, clearError } = useAction();
  const roles = { chat: t("Chat only"), admin: t("Admin") };
  const newRole = needsKey ? role : "admin";
  const isLast = keys.data?.length === 1;
  const isOwn = (key) => Boolean(ownKey?.endsWith(key.ends_with));

  function create(event) {
    event.preventDefault();
    run(async () => {
      const body = { name: name.trim(), role: newRole, ...limitsBody(newRole === "chat" ? limits : { ...limits, models: "" }) };
      const made = await call("POST", "v1/keys", { body });
      showSecret(made);
      if (!needsKey) await signIn(made.key, false);
      setName("");
      setLimits(NO_LIMITS);
      keys.refresh();
    });
  }
  function revoke() {
    run(async () => {
      await call("DELETE", `${keyPath(doomed)}?allow_keyless=${isLast}`);
      dropSecret(doomed.name);
      await connect();
      keys.refresh();
    });
  }
  function rename(text) {
    setName(text);
    clearError();
  }
  function limit(changed) {
    setLimits(changed);
    clearError();
  }
  function consequences(key) {
    const admins = keys.data.filter((own) => own.role === "admin" && !hasExpired(own));
    const isOnlyAdmin = !isLast && admins.length === 1 && admins[0].name === key.name;
    return [
      isLast
        ? t("It is the last stored key. Without any, a server on loopback lets every program on its machine in.")
        : t("Whatever uses it is refused from now on."),
      isOwn(key) && t("It is the key that you are signed in with."),
      isOnlyAdmin && t("It is the only stored admin key. Without one, models and keys cannot be managed here until `vlplat keys create NAME --role admin` is run on the server's machine."),
    ].filter(Boolean).join(" ");
  }
  const row = (key) => html`
    <tr key=${key.name}>
      <th scope="row">${key.name}${isOwn(key) && html`<span class="tag">${t("yours")}</span>`}</th>
      <td>${roles[key.role]}</td>
      <td class="mono">…${key.ends_with}</td>
      <td>${moment(key.created)}</td>
      <td class="wraps"><${LimitTags} apiKey=${key} /></td>
      <td class="right">
        <${Button} kind="quiet" onClick=${() => setEdited(key)}>${t("Edit")}<//>
        <${Button} kind="quiet warning" onClick=${() => setDoomed(key)}>${t("Revoke")}<//>
      </td>
    </tr>
  `;
  return html`
    <${Section} title=${t("API keys")}>
      <${PollFailure} error=${keys.error} />
      <div class="card listing keys">
        ${!needsKey && html`
          <${Notice} text=${t("This server has no key, so any program on its machine may use it. Once there is one, every caller needs one. The first is an admin's, and this tab signs in with it.")} />
        `}
        ${keys.data?.length > 0 && html`
          <div class="scrolls">
            <table>
              <thead>
                <tr>
                  ${[t("Name"), t("Role"), t("Key"), t("Created"), t("Limits")].map((text) => html`<th>${text}</th>`)}
                  <td />
                </tr>
              </thead>
              <tbody>${keys.data.map(row)}</tbody>
            </table>
          </div>
        `}
        <form onSubmit=${create}>
          <${Field} label=${t("New key's name")} required value=${name} onChange=${rename} />
          <${Field} label=${t("Role")} choices=${Object.entries(roles)} value=${newRole}
            disabled=${!needsKey} onChange=${setRole} />
          <details open=${showsLimits || error?.param in limits} onToggle=${({ target }) => setShowsLimits(target.open)}>
            <summary>${t("Limits")}</summary>
            <${LimitFields} form=${limits} role=${newRole} error=${error} onChange=${limit} />
          </details>
          <${Button} type="submit" icon="key" disabled=${busy}>${t("Make a key")}<//>
        </form>
        <${Failure} error=${error} reword=${inLimitTerms} />
      </div>
      ${edited && html`
        <${LimitsDialog} apiKey=${edited} isOwn=${isOwn(edited)} onSaved=${keys.refresh} onClose=${() => setEdited(null)} />
      `}
      ${doomed && html`
        <${Confirm} title=${t("Revoke {name}?", doomed)} action=${t("Revoke")} onConfirm=${revoke}
          onClose=${() => setDoomed(null)}>
          <${Message} text=${consequences(doomed)} />
        <//>
      `}
    <//>
  `;
}
