// The dashboard's entry: connect, ask for a key if need be, and show the page that the address names.

import { ClusterPage } from "./cluster/page.js";
import { SAMPLE_SECONDS, takeSample } from "./cluster/samples.js";
import { focusPage, keepFocus } from "./lib/focus.js";
import { t } from "./lib/i18n.js";
import { preferences } from "./lib/preferences.js";
import { route } from "./lib/route.js";
import { useStore } from "./lib/store.js";
import { html, render, useEffect, useErrorBoundary, useLayoutEffect, useRef } from "./lib/ui.js";
import { ModelPage } from "./models/details.js";
import { ModelsPage } from "./models/page.js";
import { Button } from "./parts/controls.js";
import { Empty, Notice, Waiting } from "./parts/displays.js";
import { Secrets } from "./parts/secrets.js";
import { pageTitles, Sidebar } from "./parts/sidebar.js";
import { SignIn } from "./parts/sign-in.js";
import { PlaygroundPage } from "./playground/page.js";
import { session } from "./server/api.js";
import { connect, signOut } from "./server/auth.js";
import { fleet, isComing, refreshFleet } from "./server/fleet.js";
import { usePoll } from "./server/requests.js";
import { UsagePage } from "./usage/page.js";

function App() {
  useStore(preferences); // a new language redraws everything
  const { role } = useStore(session);
  const [fault] = useErrorBoundary((error) => console.error(error));
  if (fault) {
    return html`
      <main class="alone">
        <${Empty} icon="alert" title=${t("The dashboard has met a fault of its own")} text=${String(fault)}>
          <${Button} kind="primary" onClick=${() => location.reload()}>${t("Reload")}<//>
        <//>
      </main>
    `;
  }
  if (role === null) return html`<${Connecting} />`;
  return role === "none" ? html`<${SignIn} />` : html`<${Shell} role=${role} />`;
}

function Connecting() {
  const { error } = usePoll(connect, 2);
  return html`
    <main class="alone">
      ${error ? html`<${Notice} tone="error" text=${error.message} />` : html`<${Waiting} />`}
    </main>
  `;
}

function Shell({ role }) {
  const { page: named, model } = useStore(route);
  const { models } = useStore(fleet);
  const { error } = usePoll(refreshFleet, models?.some((own) => isComing(own) || own.update) ? 0.5 : 2);
  // Sampled on every page, so that the charts have a past when they are opened.
  const metrics = usePoll(async (signal) => role === "admin" && takeSample(signal), SAMPLE_SECONDS, [role]);
  const page = named ?? (role === "admin" ? "models" : "playground");
  const title = pageTitles()[page];
  useEffect(() => {
    document.title = `${title} · vlplat`;
  }, [title]);
  const hasOpened = useRef(false); // on the first page, Tab still starts at the navigation
  useLayoutEffect(() => {
    if (hasOpened.current) focusPage();
    hasOpened.current = true;
  }, [page, model]);

  function content() {
    if (page === "playground") return html`<${PlaygroundPage} />`;
    if (page === "usage") return html`<${UsagePage} />`;
    if (role !== "admin") return html`<${ChatOnly} />`;
    if (page === "cluster") return html`<${ClusterPage} metricsError=${metrics.error} />`;
    return model ? html`<${ModelPage} key=${model} name=${model} />` : html`<${ModelsPage} />`;
  }
  return html`
    <div class="shell">
      <${Sidebar} page=${page} isReachable=${error?.code !== "unreachable"} />
      <main key="${page} ${model}">
        <div class="banner">
          ${error && html`<${Notice} tone="error" text="${error.message} ${t("This page keeps trying.")}" />`}
          <${Secrets} />
        </div>
        ${content()}
      </main>
    </div>
  `;
}

function ChatOnly() {
  const text = t(
    "This page needs an admin key. `vlplat keys create NAME --role admin` makes one, on the server's machine.",
  );
  return html`
    <div class="alone">
      <${Empty} icon="key" title=${t("Your key may only chat")} text=${text}>
        <a class="button primary" href="#/playground">${t("Open the Playground")}</a>
        <${Button} onClick=${signOut}>${t("Use another key")}<//>
      <//>
    </div>
  `;
}

// A file that is dropped beside the Playground would otherwise replace the page, and the conversation with it.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
const root = document.getElementById("app");
keepFocus(root);
render(html`<${App} />`, root);
