// The deployments as one YAML file: exporting it, reading one, and applying it.

import { size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { Store } from "../lib/store.js";
import { call, get } from "./api.js";

const MOST_BYTES = 16_000_000; // of the most characters that the server takes
const UTF16_MARKS = { "255,254": "utf-16le", "254,255": "utf-16be" }; // PowerShell's `>` writes the first

/** The last `request` to apply a file, and then its `result` or `error`. It can take long, so it outlives a page. */
export const applying = new Store({ request: null, result: null, error: null });

export const forgetApplying = () => applying.set({ request: null, result: null, error: null });

export const exportText = () => get("v1/export");

export const dryRun = (request, signal) => call("POST", "v1/apply", { body: { ...request, dry_run: true }, signal });

export function applyFile(request) {
  applying.set({ request, result: null, error: null });
  call("POST", "v1/apply", { body: request }).then(
    (result) => applying.set({ result }),
    (error) => applying.set({ error }),
  );
}

export async function readText(file) {
  if (file.size > MOST_BYTES) {
    throw new Error(t("{name} is {size}, too large for a file of deployments.", { name: file.name, size: size(file.size) }));
  }
  const bytes = new Uint8Array(await file.arrayBuffer());
  try {
    return new TextDecoder(UTF16_MARKS[bytes.slice(0, 2).join()] ?? "utf-8", { fatal: true }).decode(bytes);
  } catch (cause) {
    throw new Error(t("{name} is not UTF-8. Save it as that.", { name: file.name }), { cause });
  }
}
