// Buttons, fields and dialogs.

import { t } from "../lib/i18n.js";
import { html, useEffect, useId, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Icon } from "./icons.js";

/** With `label` and no children, it is an icon alone. */
export function Button({ icon, label, kind = "", children, ...rest }) {
  return html`
    <button type="button" class="button ${kind} ${children ? "" : "square"}"
      title=${label} aria-label=${label} ...${rest}>
      ${icon && html`<${Icon} name=${icon} />`}${children && html`<span>${children}</span>`}
    </button>
  `;
}

export function CopyButton({ text, kind = "quiet", children, ...rest }) {
  const [outcome, setOutcome] = useState(null);
  useEffect(() => {
    const timer = outcome && setTimeout(setOutcome, 2000, null);
    return () => clearTimeout(timer);
  }, [outcome]);
  const copy = async () => setOutcome((await toClipboard(text)) ? "copied" : "refused");
  const said = { copied: children && t("Copied"), refused: t("Not allowed: select the text to copy it") }[outcome];
  return html`
    <${Button} kind=${kind} icon=${outcome === "copied" ? "check" : "copy"} label=${children ? null : t("Copy")}
      onClick=${copy} ...${rest}>${said ?? children}<//>
  `;
}

async function toClipboard(text) {
  if (navigator.clipboard) {
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  }
  // Over plain HTTP, away from localhost, a browser has only this older way.
  function supply(event) {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }
  document.addEventListener("copy", supply);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  return isCopied;
}

/** A labelled input: a select with `choices` ([value, text] pairs), a textarea with `rows`, or a line. */
export function Field({ label, hint, problem, choices, suggestions, rows, onChange, wide, ...rest }) {
  const id = useId();
  const shared = {
    id,
    "aria-invalid": Boolean(problem),
    "aria-describedby": problem || hint ? `${id}-note` : null,
    onInput: (event) => onChange(event.target.value),
    ...rest,
  };
  const input = choices
    ? html`
        <select ...${shared}>
          ${choices.map(([value, text]) => html`<option value=${value}>${text}</option>`)}
        </select>
      `
    : rows
      ? html`<textarea rows=${rows} spellcheck=${false} ...${shared} />`
      : html`<input autocomplete="off" spellcheck=${false} list=${suggestions && `${id}-list`} ...${shared} />`;
  return html`
    <div class="field ${wide ? "wide" : ""}">
      <label for=${id}>${label}</label>
      ${input}
      ${suggestions && html`
        <datalist id="${id}-list">${suggestions.map((text) => html`<option value=${text} />`)}</datalist>
      `}
      ${(problem || hint) && html`<small id="${id}-note" class=${problem ? "problem" : ""}>${problem || hint}</small>`}
    </div>
  `;
}

export function Check({ label, onChange, ...rest }) {
  return html`
    <label class="check">
      <input type="checkbox" onChange=${(event) => onChange(event.target.checked)} ...${rest} />${label}
    </label>
  `;
}

/** One of a few [value, text] pairs. */
export function Switcher({ label, value, choices, onChange }) {
  return html`
    <div class="switcher" role="group" aria-label=${label}>
      ${choices.map(
        ([own, text]) =>
          html`<button type="button" aria-pressed=${own === value} onClick=${() => onChange(own)}>${text}</button>`,
      )}
    </div>
  `;
}

/** It is open for as long as it is rendered. The browser keeps the focus inside, and Escape closes it. */
export function Dialog({ title, kind = "", onClose, children }) {
  const [dialog, id] = [useRef(null), useId()];
  useLayoutEffect(() => {
    const [element, opener] = [dialog.current, document.activeElement];
    element.showModal();
    return () => {
      element.close();
      opener?.focus();
    };
  }, []);
  return html`
    <dialog ref=${dialog} class=${kind} aria-labelledby=${id} onClose=${onClose}>
      <header>
        <h2 id=${id}>${title}</h2>
        <${Button} kind="quiet" icon="close" label=${t("Close")} onClick=${onClose} />
      </header>
      ${children}
    </dialog>
  `;
}

export function Confirm({ title, action, kind = "danger", refusal = t("Keep it"), onConfirm, onClose, children }) {
  function confirm() {
    onClose();
    onConfirm();
  }
  return html`
    <${Dialog} title=${title} onClose=${onClose}>
      <p class="dialog-body">${children}</p>
      <footer>
        <${Button} autofocus onClick=${onClose}>${refusal}<//>
        <${Button} kind=${kind} onClick=${confirm}>${action}<//>
      </footer>
    <//>
  `;
}
