// New keys' secrets. The server gives each once, so it stays in view on every page until it is dismissed.

import { t } from "../lib/i18n.js";
import { recall, remember, Store, useStore } from "../lib/store.js";
import { html } from "../lib/ui.js";
import { Button, CopyButton } from "./controls.js";

const secrets = new Store({ made: recall("sessionStorage", "secrets") ?? [] });

export const showSecret = ({ name, key }) => keep([{ name, key }, ...othersThan(name)]);

export const dropSecret = (name) => keep(othersThan(name));

export function Secrets() {
  return useStore(secrets).made.map(({ name, key }) => html`
    <div class="secret" role="status" key=${name}>
      <p>${t("Copy the key “{name}” now. It is not shown again.", { name })}</p>
      <code>${key}</code>
      <div class="actions">
        <${CopyButton} kind="" text=${key}>${t("Copy")}<//>
        <${Button} kind="quiet" icon="close" label=${t("Dismiss")} onClick=${() => dropSecret(name)} />
      </div>
    </div>
  `);
}

const othersThan = (name) => secrets.state.made.filter((own) => own.name !== name);

function keep(made) {
  secrets.set({ made });
  remember("sessionStorage", "secrets", made);
}
