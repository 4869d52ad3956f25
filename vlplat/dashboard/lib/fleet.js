// The launched models, which every page reads, and the launches that have failed.

import { call, get, modelPath, session } from "./api.js";
import { Store } from "./store.js";

export const fleet = new Store({ models: null, failures: [] });

// A launch that fails leaves the list, so those under way are kept here, each with the form that made it.
const underWay = new Map();
let [asked, answered] = [0, 0];

export const canAnswer = (model) => model.status === "READY" || model.status === "IDLE";

export const isComing = (model) =>
  ["CREATING", "LOADING", "READY"].includes(model.status) && model.ready_replicas < model.replicas;

export async function refreshFleet(signal) {
  const turn = ++asked;
  const { data: models } = await get("v1/models", signal);
  if (turn < answered) return;
  answered = turn;
  for (const model of models) {
    if (canAnswer(model) || model.status === "TERMINATING") underWay.delete(model.id);
    else if (!underWay.has(model.id)) underWay.set(model.id, null);
  }
  const isListed = (name) => models.some((model) => model.id === name);
  fleet.set({ models, failures: fleet.state.failures.filter(({ name }) => !isListed(name)) });
  if (session.state.role !== "admin") return;
  await Promise.all([...underWay.keys()].filter((name) => !isListed(name)).map(noteFailure));
}

export async function launch(body, form) {
  const { model_uid: name } = await call("POST", "v1/models?wait_ready=false", { body });
  dismissFailure(name);
  underWay.set(name, form);
  await refreshFleet();
}

export async function terminate(name) {
  underWay.delete(name);
  await call("DELETE", modelPath(name));
  await refreshFleet();
}

export function dismissFailure(name) {
  fleet.set({ failures: fleet.state.failures.filter((failure) => failure.name !== name) });
}

async function noteFailure(name) {
  try {
    const { stage, error } = await get(modelPath(name, "/progress"));
    if (stage !== "failed" || !underWay.has(name)) return;
    fleet.set({ failures: [...fleet.state.failures, { name, message: error, form: underWay.get(name) }] });
  } catch (error) {
    if (error.status !== 404) throw error; // with 404, someone has cancelled it
  }
  underWay.delete(name);
}
