// Whether a model writes boxes. The server says so by counting a request for them, or refusing to.

import { recall, remember, useStore } from "../../lib/store.js";
import { call } from "../../server/api.js";
import { fleet, versionOf } from "../../server/fleet.js";
import { useSettled } from "../../server/requests.js";
import { lacksBoxes } from "../request.js";

/** False until it is known of all the `names`. */
export function useWritesBoxes(names) {
  const { models } = useStore(fleet);
  const chosen = names.map((name) => models.find(({ id }) => id === name));
  const { data, stale } = useSettled(
    (signal) => Promise.all(chosen.map((model) => model && writesBoxes(model, signal))),
    0,
    [JSON.stringify(chosen.map((model) => model && [model.id, versionOf(model), model.status]))],
  );
  return !stale && Boolean(data?.every(Boolean));
}

async function writesBoxes(model, signal) {
  const [{ id, status }, version] = [model, versionOf(model)];
  const name = `boxes.${id}`;
  const known = recall("localStorage", name);
  if (known?.version === version) return known.writes;
  if (status !== "READY") return false; // asking would load an idle model
  const canvas = Object.assign(document.createElement("canvas"), { width: 64, height: 64 });
  const content = [{ type: "image_url", image_url: { url: canvas.toDataURL(), detail: "low" } }];
  const body = { model: id, messages: [{ role: "user", content }], boxes: true };
  let writes = true;
  try {
    await call("POST", "v1/chat/count", { body, signal });
  } catch (error) {
    if (!lacksBoxes(error)) throw error;
    writes = false;
  }
  remember("localStorage", name, { version, writes });
  return writes;
}
