// The navigation, and the choices of language and theme.

import { t } from "../lib/i18n.js";
import { prefer, preferences } from "../lib/preferences.js";
import { useStore } from "../lib/store.js";
import { html } from "../lib/ui.js";
import { session } from "../server/api.js";
import { signOut } from "../server/auth.js";
import { Button } from "./controls.js";
import { Icon } from "./icons.js";

export const pageTitles = () => ({
  models: t("Models"),
  playground: t("Playground"),
  usage: t("Usage"),
  cluster: t("Cluster"),
});

export const Brand = () => html`<span class="brand"><img src="dashboard/icon.svg" alt="" />vlplat</span>`;

export function Sidebar({ page, isReachable }) {
  const { needsKey } = useStore(session);
  return html`
    <header class="sidebar">
      <${Brand} />
      <nav aria-label=${t("Pages")}>
        ${Object.entries(pageTitles()).map(([name, title]) => html`
          <a href="#/${name}" aria-current=${name === page ? "page" : null}><${Icon} name=${name} />${title}</a>
        `)}
      </nav>
      <div class="server">
        <span class="status ${isReachable ? "good" : "bad"}">${isReachable ? t("Connected") : t("No answer")}</span>
        <span>${location.host}</span>
        <a href="docs" target="_blank">${t("API reference")}</a>
      </div>
      <div class="preferences">
        <${Preferences} />
        ${needsKey && html`<${Button} kind="quiet" icon="leave" label=${t("Sign out")} onClick=${signOut} />`}
      </div>
    </header>
  `;
}

export function Preferences() {
  const { language, theme } = useStore(preferences);
  const [other, otherName] = language === "zh" ? ["en", "English"] : ["zh", "中文"];
  const [next, label] = {
    system: ["light", t("Theme: the system's")],
    light: ["dark", t("Theme: light")],
    dark: ["system", t("Theme: dark")],
  }[theme];
  return html`
    <${Button} kind="quiet" icon="globe" lang=${other} onClick=${() => prefer({ language: other })}>${otherName}<//>
    <${Button} kind="quiet" icon=${theme} label=${label} onClick=${() => prefer({ theme: next })} />
  `;
}
