// What the draft's files would cost each model, as the server counts it.

import { call, wasAborted } from "../lib/api.js";
import { useSettled } from "../lib/requests.js";
import { blamedFile, chatRequest, DEFAULT_SETTINGS, explain } from "./request.js";

/** Its `data` has, for each side: `byFile`, from ids to { tokens, pictures } or { problem }; and the `total`. */
export function useCosts({ models, turns, files, settings }) {
  const { system, detail, max_image_tokens: budget } = settings;
  const own = { ...DEFAULT_SETTINGS, system, detail, max_image_tokens: budget };
  return useSettled(
    (signal) =>
      Promise.all(models.map((model, side) => countFor({ model, side, turns, settings: own }, files, signal))),
    0.1,
    [models, turns, files, detail, budget],
  );
}

// With the history, since a budget is shared by every picture in the request.
async function countFor(question, files, signal) {
  const byFile = new Map();
  for (let left = files; left.length > 0; left = left.filter(({ id }) => !byFile.has(id))) {
    const request = chatRequest({ ...question, turns: [...question.turns, { text: "", files: left }] });
    try {
      const total = await call("POST", "v1/chat/count", { body: request.body, signal });
      for (const file of left) {
        const images = total.images.filter(({ part }) => request.files.get(part) === file);
        const tokens = images.reduce((sum, image) => sum + image.tokens, 0);
        byFile.set(file.id, { tokens, pictures: images.reduce((sum, image) => sum + (image.seconds?.length ?? 1), 0) });
      }
      return { model: question.model, byFile, total };
    } catch (error) {
      if (wasAborted(error)) throw error;
      const blamed = blamedFile(error, request.files); // the others are then counted without it
      const problem = explain(error, request.files);
      for (const { id } of left.includes(blamed) ? [blamed] : left) byFile.set(id, { problem });
    }
  }
  return { model: question.model, byFile, total: null };
}
