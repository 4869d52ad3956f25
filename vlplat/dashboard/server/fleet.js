// The launched models, which every page reads, and the launches that are under way or have failed.

import { preferences } from "../lib/preferences.js";
import { onStored, recall, remember, Store } from "../lib/store.js";
import { call, get, modelPath, session } from "./api.js";

const storedLaunches = () => recall("localStorage", "launches") ?? [];

/**
 * A launch that fails leaves the server's list, so `launches` has each one's `name`, the `form` that made it, and
 * once it has failed, its `messages` by language.
 * `heardAt` is when the last list that arrived was asked for.
 */
export const fleet = new Store({ models: null, launches: storedLaunches(), heardAt: 0 });

onStored("launches", () => fleet.set({ launches: storedLaunches() }));

export const canAnswer = (model) => model.status === "READY" || model.status === "IDLE";

/** One that embeds or reranks does not. */
export const canChat = (model) => canAnswer(model) && model.model_ability.includes("chat");

/** For logprobs, llama.cpp would read the whole conversation again at each turn. */
export const hasCheapLogprobs = (name) =>
  fleet.state.models.some(({ id, backend, supports }) => id === name && backend !== "llamacpp" && supports?.includes("logprobs"));

/** It changes when the name comes to stand for another checkpoint, by a launch or an update. */
export const versionOf = ({ created, source, commit, family }) => JSON.stringify([created, source, commit, family]);

export const isComing = (model) =>
  ["CREATING", "LOADING", "READY"].includes(model.status) && model.ready_replicas < model.replicas;

/** It changes when memory is taken or freed, and so when what was said of free memory may no longer hold. */
export const occupancy = (models) =>
  JSON.stringify(models?.map(({ id, status, replicas, source, update }) => [id, status, replicas, source, !update]));

export async function refreshFleet(signal) {
  const askedAt = performance.now();
  const { data: models } = await get("v1/models", signal);
  if (askedAt < fleet.state.heardAt) return;
  fleet.set({ models, heardAt: askedAt });
  if (session.state.role !== "admin") return;
  for (const model of models) {
    const known = launchOf(model.id);
    if (canAnswer(model) || model.status === "TERMINATING") forgetLaunch(model.id);
    else if (!known || known.messages) noteLaunch({ name: model.id, form: known?.form });
  }
  const isOutdated = ({ name, messages }) =>
    messages ? !messages[preferences.state.language] : !models.some((model) => model.id === name);
  await Promise.all(fleet.state.launches.filter(isOutdated).map(findOutcome));
}

export async function launch(body, form) {
  const { model_uid: name } = await call("POST", "v1/models?wait_ready=false", { body });
  noteLaunch({ name, form });
  await refreshFleet();
}

export async function terminate(name) {
  await call("DELETE", modelPath(name));
  forgetLaunch(name);
  await refreshFleet();
}

export const failureOf = (own) =>
  own?.messages && (own.messages[preferences.state.language] ?? Object.values(own.messages)[0]);

export const launchOf = (name) => fleet.state.launches.find((own) => own.name === name);

export function forgetLaunch(name) {
  if (launchOf(name)) keepLaunches(othersThan(name));
}

const noteLaunch = (own) => keepLaunches([...othersThan(own.name), own]);

const othersThan = (name) => fleet.state.launches.filter((own) => own.name !== name);

function keepLaunches(launches) {
  fleet.set({ launches });
  remember("localStorage", "launches", launches);
}

async function findOutcome(own) {
  const progress = await get(modelPath(own.name, "/progress")).catch((error) => {
    if (error.status !== 404) throw error; // with 404, it was cancelled, or the server has restarted since
  });
  if (launchOf(own.name) !== own) return;
  const message = progress?.stage === "failed" ? progress.error : failureOf(own);
  if (message) noteLaunch({ ...own, messages: { ...own.messages, [preferences.state.language]: message } });
  else if (!progress) forgetLaunch(own.name);
}
