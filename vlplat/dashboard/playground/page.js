// The Playground: one conversation, with one model or two.

import { t } from "../lib/i18n.js";
import { useStore } from "../lib/store.js";
import { html, useLayoutEffect, useState } from "../lib/ui.js";
import { Button } from "../parts/controls.js";
import { Empty, Waiting } from "../parts/displays.js";
import { Icon } from "../parts/icons.js";
import { session } from "../server/api.js";
import { canChat, fleet, isComing } from "../server/fleet.js";
import { useCosts } from "./attachments/costs.js";
import { CodeDialog } from "./code-dialog.js";
import { Composer, focusComposer } from "./composer.js";
import { attach, chooseModel, conversation, hasDraft, reset, setModels } from "./conversation.js";
import { Settings } from "./settings.js";
import { Transcript } from "./transcript.js";

export function PlaygroundPage() {
  const state = useStore(conversation);
  const { models } = useStore(fleet);
  const ready = models?.filter(canChat).map((model) => model.id) ?? [];
  // Once something has been said or typed, the choice of model is never changed for the user.
  const isBlank = state.turns.length === 0 && !hasDraft(state);
  const isListed = (name) => models.some((model) => model.id === name);
  const needsModel = ready.length > 0 && (state.models.length === 0 || (isBlank && !state.models.every(isListed)));
  useLayoutEffect(() => {
    if (!needsModel) return;
    const left = state.models.filter(isListed);
    setModels(left.length ? left : [ready[0]]);
  }, [needsModel]);

  if (!models || needsModel) return html`<div class="alone"><${Waiting} /></div>`;
  if (ready.length === 0 && isBlank) return html`<${NoModel} isOneComing=${models.some(isComing)} />`;
  return html`<${Playground} state=${state} ready=${ready} />`;
}

function NoModel({ isOneComing }) {
  const isAdmin = session.state.role === "admin";
  const advice = isAdmin
    ? t("Launch one, and come back to chat with it.")
    : t("Ask whoever runs this server to launch one.");
  return html`
    <div class="alone">
      <${Empty} icon="playground" title=${t("No model is ready")}
        text=${isOneComing ? t("One is loading. This page opens when it is ready.") : advice}>
        ${isAdmin && html`<a class="button primary" href="#/models">${t("Go to Models")}</a>`}
      <//>
    </div>
  `;
}

function Playground({ state, ready }) {
  const [showsSettings, setShowsSettings] = useState(() => matchMedia("(min-width: 75rem)").matches);
  const [showsCode, setShowsCode] = useState(false);
  const isDragging = useIncomingFiles();
  const costs = useCosts(state);
  const problems = [...state.problems, ...(costs.error && !costs.stale ? [costs.error] : [])];
  const blamed = problems.flatMap((problem) => problem.setting ?? []);
  useLayoutEffect(() => {
    // On a narrow screen the settings would cover the message.
    if (blamed.length > 0 && !matchMedia("(max-width: 62rem)").matches) setShowsSettings(true);
  }, [blamed.join()]);
  const [first, second] = state.models;
  const compare = () => setModels(second ? [first] : [first, ready.find((name) => name !== first) ?? first]);
  const picker = (chosen, side) => html`
    <select aria-label=${side ? t("Second model") : t("Model")} value=${chosen}
      onChange=${(event) => chooseModel(side, event.target.value)}>
      ${[...new Set([...ready, chosen])].map((name) => html`
        <option key=${name} value=${name}>${ready.includes(name) ? name : t("{name} (not running)", { name })}</option>
      `)}
    </select>
  `;
  function startAgain() {
    reset();
    focusComposer();
  }
  return html`
    <div class="playground ${second ? "comparing" : ""}">
      <h1 class="unseen">${t("Playground")}</h1>
      <header class="toolbar">
        ${state.models.map(picker)}
        <${Button} kind="quiet" icon="columns" aria-pressed=${Boolean(second)} title=${t("Two models side by side")}
          onClick=${compare}>${t("Compare")}<//>
        <span class="gap" />
        <${Button} kind="quiet" icon="reset" title=${t("End this conversation, and start another")}
          onClick=${startAgain}>${t("Reset")}<//>
        <${Button} kind="quiet" icon="code" title=${t("Copy as curl or Python")}
          disabled=${!hasDraft(state) && state.turns.length === 0}
          onClick=${() => setShowsCode(true)}>${t("Copy as code")}<//>
        <${Button} kind="quiet" icon="sliders" title=${t("Settings")} aria-pressed=${showsSettings}
          onClick=${() => setShowsSettings(!showsSettings)}>${t("Settings")}<//>
      </header>
      <div class="chat">
        <${Transcript} state=${state} />
        <${Composer} state=${state} costs=${costs} problems=${problems} />
        ${isDragging && html`<div class="drop-zone"><${Icon} name="image" />${t("Drop to attach")}</div>`}
      </div>
      ${showsSettings && html`
        <${Settings} settings=${state.settings} blamed=${blamed} onClose=${() => setShowsSettings(false)} />
      `}
      ${showsCode && html`<${CodeDialog} state=${state} onClose=${() => setShowsCode(false)} />`}
    </div>
  `;
}

/** Attaches what is dropped or pasted anywhere on the page. Gives whether files are being held over it. */
function useIncomingFiles() {
  const [depth, setDepth] = useState(0); // each element that the pointer crosses is entered and left
  useLayoutEffect(() => {
    const listening = new AbortController();
    const on = (name, handle) => addEventListener(name, handle, { signal: listening.signal });
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    on("dragenter", (event) => hasFiles(event) && setDepth((earlier) => earlier + 1));
    on("dragleave", () => setDepth((earlier) => Math.max(0, earlier - 1)));
    on("drop", (event) => {
      setDepth(0);
      if (hasFiles(event)) attach(event.dataTransfer.files);
    });
    on("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs put a picture of the copied text beside it, and then the text is what was meant.
      if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      attach(files, true);
    });
    return () => listening.abort();
  }, []);
  return depth > 0;
}
