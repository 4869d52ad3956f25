// Listing, making and revoking API keys.

import { call, get, session } from "../lib/api.js";
import { connect, signIn } from "../lib/auth.js";
import { moment } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { useAction, usePoll } from "../lib/requests.js";
import { Store, useStore } from "../lib/store.js";
import { html, useState } from "../lib/ui.js";
import { Button, Confirm, CopyButton, Field } from "../parts/controls.js";
import { Failure, Notice, PollFailure, Section } from "../parts/displays.js";

// Outside the component: the first key locks this page out for a moment, and its secret comes only once.
const fresh = new Store({ made: null });

export function Keys() {
  const keys = usePoll((signal) => get("v1/keys", signal), 10);
  const { needsKey, key: ownKey } = useStore(session);
  const { made } = useStore(fresh);
  const [name, setName] = useState("");
  const [role, setRole] = useState("chat");
  const [doomed, setDoomed] = useState(null);
  const { run, busy, error } = useAction();
  const roles = { chat: t("Chat only"), admin: t("Admin") };
  const isLast = keys.data?.length === 1;

  function create(event) {
    event.preventDefault();
    run(async () => {
      const body = { name: name.trim(), role: needsKey ? role : "admin" };
      fresh.set({ made: await call("POST", "v1/keys", { body }) });
      if (!needsKey) await signIn(fresh.state.made.key, false);
      setName("");
      keys.refresh();
    });
  }
  function revoke() {
    run(async () => {
      await call("DELETE", `v1/keys/${encodeURIComponent(doomed.name)}?allow_keyless=${isLast}`);
      if (made?.name === doomed.name) fresh.set({ made: null });
      await connect();
      keys.refresh();
    });
  }
  const row = (key) => html`
    <tr key=${key.name}>
      <th scope="row">${key.name}${ownKey?.endsWith(key.ends_with) && html`<span class="tag">${t("yours")}</span>`}</th>
      <td>${roles[key.role]}</td>
      <td class="mono">…${key.ends_with}</td>
      <td>${moment(key.created)}</td>
      <td class="right"><${Button} kind="quiet warning" onClick=${() => setDoomed(key)}>${t("Revoke")}<//></td>
    </tr>
  `;
  return html`
    <${Section} title=${t("API keys")}>
      <${PollFailure} error=${keys.error} />
      <div class="card keys">
        ${!needsKey && html`
          <${Notice} text=${t("This server has no key, so any program on its machine may use it. Once there is one, every caller needs one. The first is an admin's, and this tab signs in with it.")} />
        `}
        ${keys.data?.length > 0 && html`
          <div class="scrolls">
            <table>
              <thead>
                <tr><th>${t("Name")}</th><th>${t("Role")}</th><th>${t("Key")}</th><th>${t("Created")}</th><td /></tr>
              </thead>
              <tbody>${keys.data.map(row)}</tbody>
            </table>
          </div>
        `}
        ${made && html`
          <div class="secret" role="status">
            <p>${t("Copy the key “{name}” now. It is not shown again.", made)}</p>
            <code>${made.key}</code>
            <div class="actions">
              <${CopyButton} kind="" text=${made.key}>${t("Copy")}<//>
              <${Button} kind="quiet" icon="close" label=${t("Dismiss")} onClick=${() => fresh.set({ made: null })} />
            </div>
          </div>
        `}
        <form onSubmit=${create}>
          <${Field} label=${t("New key's name")} required value=${name} onChange=${setName} />
          <${Field} label=${t("Role")} choices=${Object.entries(roles)} value=${needsKey ? role : "admin"}
            disabled=${!needsKey} onChange=${setRole} />
          <${Button} type="submit" icon="key" disabled=${busy}>${t("Make a key")}<//>
        </form>
        <${Failure} error=${error} />
      </div>
      ${doomed && html`
        <${Confirm} title=${t("Revoke {name}?", doomed)} action=${t("Revoke")} onConfirm=${revoke}
          onClose=${() => setDoomed(null)}>
          ${isLast
            ? t("It is the last stored key. Without any, a server on loopback lets every program on its machine in.")
            : t("Whatever uses it is refused from now on.")}
        <//>
      `}
    <//>
  `;
}
