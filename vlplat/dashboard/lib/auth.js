// Finding out whether the server wants a key, and what ours may do.

import { call, get, session } from "./api.js";
import { remember } from "./store.js";

export async function connect(signal) {
  const { auth: needsKey } = await get("v1/cluster/auth", signal);
  const { key } = session.state;
  session.set({ needsKey, role: needsKey ? await roleOf(key) : "admin" });
}

/** Gives whether the server knows the key. */
export async function signIn(key, onThisDevice) {
  const role = await roleOf(key);
  if (role === "none") return false;
  forgetKey();
  remember(onThisDevice ? "localStorage" : "sessionStorage", "key", key);
  session.set({ key, role, needsKey: true });
  return true;
}

export function signOut() {
  forgetKey();
  location.reload(); // which forgets the conversation too
}

function forgetKey() {
  for (const area of ["sessionStorage", "localStorage"]) remember(area, "key", null);
}

async function roleOf(key) {
  if (!key) return "none";
  try {
    await call("GET", "v1/keys", { key });
  } catch (error) {
    if (error.status === 401) return "none";
    if (error.code === "insufficient_role") return "chat";
    if (error.code !== "supervisor_unreachable") throw error; // with that, the key was let through
  }
  return "admin";
}
