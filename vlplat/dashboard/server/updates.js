// The updates that this browser follows, until they succeed or their failure is dismissed.

import { onStored, recall, remember, Store } from "../lib/store.js";
import { call, modelPath } from "./api.js";
import { refreshFleet } from "./fleet.js";

const stored = () => recall("localStorage", "updates") ?? [];

/** Each has its model's `id` and `created`, the `edits` to the form that make it, and the time `at` which it was seen. */
export const updates = new Store({ followed: stored() });

onStored("updates", () => updates.set({ followed: stored() }));

export const updateOf = ({ id, created }) => updates.state.followed.find((own) => own.id === id && own.created === created);

export const followUpdate = ({ id, created }, edits) => keep([...othersThan(id), { id, created, edits, at: Date.now() }]);

export const forgetUpdate = ({ id }) => keep(othersThan(id));

export async function startUpdate(model, body, edits) {
  await call("POST", modelPath(model.id, "/update?wait_ready=false"), { body });
  followUpdate(model, edits);
  await refreshFleet();
}

export async function cancelUpdate(model) {
  await call("DELETE", modelPath(model.id, "/update"));
  await refreshFleet();
  forgetUpdate(model);
}

const othersThan = (id) => updates.state.followed.filter((own) => own.id !== id);

function keep(followed) {
  updates.set({ followed });
  remember("localStorage", "updates", followed);
}
