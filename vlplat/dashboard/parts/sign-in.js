// Asking for an API key.

import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useState } from "../lib/ui.js";
import { session } from "../server/api.js";
import { noticeKeyless, noticeRenewal, signIn } from "../server/auth.js";
import { useAction, usePoll } from "../server/requests.js";
import { Button, Check, Field } from "./controls.js";
import { Failure, Message, Notice } from "./displays.js";
import { Secrets } from "./secrets.js";
import { Brand, Preferences } from "./sidebar.js";

export function SignIn() {
  const [key, setKey] = useState("");
  const [onThisDevice, setOnThisDevice] = useState(false);
  const { run, busy, error, clearError } = useAction();
  const { key: oldKey, expiry } = useStore(session);
  usePoll(noticeKeyless, 5);
  usePoll(noticeRenewal, 5);
  function type(text) {
    setKey(text);
    clearError();
  }
  function submit(event) {
    event.preventDefault();
    run(async () => {
      if (await signIn(key.trim(), onThisDevice)) return;
      throw new Error(t("The server does not know that key. Check that it is whole, and has not been revoked."));
    });
  }
  return html`
    <main class="alone">
      <form class="card sign-in" onSubmit=${submit}>
        <${Brand} />
        <h1>${t("This server needs a key")}</h1>
        ${oldKey && !error && html`
          <${Notice} tone="warning" text=${expiry?.message ?? t("The key that you gave before no longer works.")} />
        `}
        <${Secrets} />
        <${Field} label=${t("API key")} type="password" required autofocus value=${key} onChange=${type} />
        <${Check} label=${t("Remember it on this device")} checked=${onThisDevice} onChange=${setOnThisDevice} />
        <${Failure} error=${error} />
        <${Button} kind="primary" type="submit" disabled=${busy}>${t("Sign in")}<//>
        <p class="muted">
          <${Message} text=${t("No key? `vlplat keys create NAME --role admin` makes one, on the server's machine.")} />
        </p>
      </form>
      <div class="preferences"><${Preferences} /></div>
    </main>
  `;
}
