// The conversation and its draft. They last while other pages are shown, and belong to this tab alone.

import { recall, remember, Store } from "../lib/store.js";
import { Answer } from "./answer.js";
import { readAttachment, release } from "./files.js";
import { DEFAULT_SETTINGS } from "./request.js";

const kept = recall("sessionStorage", "playground");

/** A turn has `text`, `files`, and an answer from each of the one or two `models`. */
export const conversation = new Store({
  models: kept?.models ?? [],
  settings: { ...DEFAULT_SETTINGS, ...kept?.settings },
  turns: [],
  draft: "",
  files: [],
  reading: 0, // batches of files that are not yet in `files`
  problem: null,
});

let turnsMade = 0;
const redraw = () => conversation.set({});

export const isAnswering = ({ turns }) => Boolean(turns.at(-1)?.answers.some((answer) => answer.state === "running"));

export const hasDraft = ({ draft, files }) => Boolean(draft.trim() || files.length);

export function setModels(models) {
  keep({ models });
}

export function chooseModel(side, name) {
  keep({ models: conversation.state.models.toSpliced(side, 1, name) });
}

export function changeSettings(changes) {
  keep({ settings: { ...conversation.state.settings, ...changes } });
}

export async function attach(files, isPasted = false) {
  conversation.set({ reading: conversation.state.reading + 1 });
  const outcomes = await Promise.allSettled([...files].map((file) => readAttachment(file, isPasted)));
  conversation.set({
    reading: conversation.state.reading - 1,
    files: [...conversation.state.files, ...outcomes.flatMap(({ value }) => value ?? [])],
    problem: outcomes.flatMap(({ reason }) => reason?.message ?? []).join("\n") || null,
  });
}

export function detach(file) {
  release(file);
  conversation.set({ files: conversation.state.files.filter((own) => own !== file), problem: null });
}

export function choosePages(file, pages) {
  conversation.set({ files: conversation.state.files.map((own) => (own === file ? { ...file, pages } : own)) });
}

export async function send() {
  const { state } = conversation;
  if (!hasDraft(state) || isAnswering(state) || state.reading) return;
  const turn = { id: ++turnsMade, text: state.draft.trim(), files: state.files };
  const turns = [...state.turns, turn];
  turn.answers = state.models.map((model, side) => new Answer({ model, side, turns, settings: state.settings }));
  conversation.set({ turns, draft: "", files: [], problem: null });
  await Promise.all(turn.answers.map((answer) => answer.run(redraw)));
  const isUnanswered = turn.answers.every((answer) => answer.state === "failed" && answer.isEmpty);
  if (isUnanswered && conversation.state.turns.at(-1) === turn) takeBack(turn);
}

/** Of the last turn, with the model and the settings as they now are. */
export async function regenerate(side) {
  const { turns, models, settings } = conversation.state;
  const { answers } = turns.at(-1);
  const earlier = answers[side];
  const answer = new Answer({ model: models[side] ?? earlier.question.model, side, turns, settings });
  answers[side] = answer;
  conversation.set({ problem: null });
  await answer.run(redraw);
  if (answer.state === "failed" && answer.isEmpty && !earlier.isEmpty) {
    answers[side] = earlier;
    conversation.set({ problem: answer.problem });
  }
}

export function stop() {
  for (const answer of conversation.state.turns.at(-1)?.answers ?? []) answer.stop();
}

/** What has not been sent is kept. */
export function reset() {
  stop();
  conversation.state.turns.flatMap((turn) => turn.files).forEach(release);
  conversation.set({ turns: [], problem: null });
}

/** A message that got no answer returns to the draft, before whatever has been typed since. */
function takeBack(turn) {
  const { turns, draft, files } = conversation.state;
  conversation.set({
    turns: turns.slice(0, -1),
    draft: [turn.text, draft].filter(Boolean).join("\n"),
    files: [...turn.files, ...files],
    problem: [...new Set(turn.answers.map((answer) => answer.problem))].join("\n"),
  });
}

function keep(changes) {
  conversation.set(changes);
  const { models, settings } = conversation.state;
  remember("sessionStorage", "playground", { models, settings });
}
