// What files cost a model, and which of their pages it sees, as the server counts them.

import { useStore } from "../../lib/store.js";
import { call } from "../../server/api.js";
import { canAnswer, fleet, versionOf } from "../../server/fleet.js";
import { useSettled } from "../../server/requests.js";
import { blamedFile, chatRequest, DEFAULT_SETTINGS, explain } from "../request.js";
import { keepPages, pagesOf } from "./files.js";

/** Its `data` has, for each side: `byFile`, from ids to { tokens, pictures } or { problem }; and the `total`. */
export function useCosts({ models, turns, files, settings }) {
  const { system, detail, max_image_tokens: budget } = settings;
  const own = { ...DEFAULT_SETTINGS, system, detail, max_image_tokens: budget };
  const running = useStore(fleet).models.filter((model) => models.includes(model.id) && canAnswer(model));
  const history = turns.at(-1)?.answers.map((answer) => answer.state === "running" || answer.text.length);
  return useSettled(
    (signal) =>
      Promise.all(models.map((model, side) => countFor({ model, side, turns, settings: own }, files, signal))),
    0.2,
    [models, turns, files, system, detail, budget, running.map(versionOf).join(), history?.join()],
  );
}

/** The pages of a file that was sent. They are asked for only if it went before it had been counted. */
export function usePages(file, model) {
  const inputs = { model, side: 0, turns: [], settings: { ...DEFAULT_SETTINGS, detail: "low" } };
  useSettled(async (signal) => pagesOf(file) ?? countFor(inputs, [file], signal), 0, [file]);
  return pagesOf(file) ?? [];
}

// With the history, since a budget is shared by every picture in the request.
async function countFor(inputs, files, signal) {
  const byFile = new Map();
  for (let left = files; left.length > 0; left = left.filter(({ id }) => !byFile.has(id))) {
    const request = chatRequest({ ...inputs, turns: [...inputs.turns, { text: "", files: left }] });
    try {
      const query = left.some((file) => file.hasPages && !pagesOf(file)) ? "?thumbnails=true" : "";
      const total = await call("POST", `v1/chat/count${query}`, { body: request.body, signal });
      for (const file of left) {
        const images = total.images.filter(({ part }) => request.files.get(part) === file);
        const tokens = images.reduce((sum, image) => sum + image.tokens, 0);
        byFile.set(file.id, { tokens, pictures: images.reduce((sum, image) => sum + (image.seconds?.length ?? 1), 0) });
        keepPages(file, images);
      }
      return { model: inputs.model, byFile, total };
    } catch (error) {
      const [blamed, problem] = [blamedFile(error, request.files), explain(error, request.files)];
      if (!left.includes(blamed)) throw problem; // which says nothing against any of these files
      byFile.set(blamed.id, { problem }); // the others are then counted without it
    }
  }
  return { model: inputs.model, byFile, total: null };
}
