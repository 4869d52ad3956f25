// The turns so far, with each answer's figures.

import { duration, inTokens, rate } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { html } from "../lib/ui.js";
import { Button, CopyButton } from "../parts/controls.js";
import { Empty, Notice, Waiting } from "../parts/displays.js";
import { useFollowing } from "../parts/following.js";
import { CodeBlock, Markdown } from "../parts/markdown.js";
import { focusComposer, pickFiles } from "./composer.js";
import { changeSettings, conversation, regenerate } from "./conversation.js";
import { Marked, Preview } from "./preview.js";

export function Transcript({ turns }) {
  const following = useFollowing(turns.length);
  return html`
    <div class="transcript" role="log" aria-label=${t("Conversation")} tabindex="0" ...${following}>
      ${turns.length === 0 && html`<${Welcome} />`}
      ${turns.map((turn) => html`<${Turn} key=${turn.id} turn=${turn} isLast=${turn === turns.at(-1)} />`)}
    </div>
  `;
}

function Welcome() {
  const ideas = [
    [t("Describe it"), t("Describe this picture in detail.")],
    [t("Read the text"), t("Write out all the text in this document, as Markdown.")],
    [t("Find objects"), t("Find the main objects, and give each as JSON with bbox_2d and label."), { boxes: true }],
  ];
  function use(draft, settings = {}) {
    changeSettings(settings);
    conversation.set({ draft });
    focusComposer();
  }
  return html`
    <div class="welcome">
      <${Empty} icon="image" title=${t("Show the model something")}
        text=${t("Drop, paste or pick images, PDFs and videos. Each shows its cost in tokens before you send it.")}>
        <${Button} kind="primary" icon="clip" onClick=${pickFiles}>${t("Choose files")}<//>
      <//>
      <div class="ideas">
        ${ideas.map(([title, draft, settings]) => html`
          <button type="button" class="card" onClick=${() => use(draft, settings)}>
            <b>${title}</b><span>${draft}</span>
          </button>
        `)}
      </div>
    </div>
  `;
}

function Turn({ turn, isLast }) {
  return html`
    <div class="turn">
      <div class="question">
        ${turn.files.length > 0 && html`
          <div class="pictures">${turn.files.map((file) => html`<${Preview} file=${file} controls />`)}</div>
        `}
        ${turn.text && html`<p>${turn.text}</p>`}
      </div>
      <div class="answers">
        ${turn.answers.map((answer, side) => html`
          <${AnswerView} answer=${answer} onRegenerate=${isLast && (() => regenerate(side))} />
        `)}
      </div>
    </div>
  `;
}

function AnswerView({ answer, onRegenerate }) {
  const { state, text, reasoning, question } = answer;
  const isRunning = state === "running";
  const body = answer.isJson ? html`<${CodeBlock} language="json" text=${text} />` : html`<${Markdown} text=${text} />`;
  return html`
    <article class="answer ${state}" aria-label=${question.model} aria-busy=${isRunning}>
      <header>
        <b>${question.model}</b>
        ${state === "stopped" && html`<span class="tag">${t("Stopped")}</span>`}
        ${answer.isCutShort && html`<span class="tag">${t("Reached the token limit")}</span>`}
      </header>
      ${reasoning && html`
        <details class="reasoning" open=${!text}>
          <summary>${t("Reasoning")}</summary>
          <${Markdown} text=${reasoning} />
        </details>
      `}
      ${text && body}
      ${answer.isEmpty && isRunning && html`<${Waiting} text=${t("Reading the prompt…")} />`}
      ${answer.isEmpty && state === "done" && html`
        <p class="muted">${t("The model ended its answer without any text.")}</p>
      `}
      ${answer.marked && html`<${Marked} ...${answer.marked} />`}
      ${answer.problem && html`<${Notice} tone="error" text=${answer.problem} />`}
      <footer>
        <${Figures} answer=${answer} />
        ${!isRunning && text && html`<${CopyButton} text=${text} />`}
        ${!isRunning && onRegenerate && html`
          <${Button} kind="quiet" icon="redo" label=${t("Regenerate")} onClick=${onRegenerate} />
        `}
      </footer>
    </article>
  `;
}

function Figures({ answer: { firstTokenSeconds, tokensPerSecond, usage } }) {
  const figures = [
    firstTokenSeconds !== null && t("First token {time}", { time: duration(firstTokenSeconds) }),
    tokensPerSecond !== null && t("{rate} tokens/s", { rate: rate(tokensPerSecond) }),
    usage && inTokens(usage.completion_tokens),
    usage && t("Cached {cached} of {prompt} prompt tokens", {
      cached: usage.prompt_tokens_details.cached_tokens,
      prompt: usage.prompt_tokens,
    }),
  ];
  return html`<ul class="figures">${figures.filter(Boolean).map((figure) => html`<li>${figure}</li>`)}</ul>`;
}
