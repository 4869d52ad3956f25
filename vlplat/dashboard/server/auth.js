// Finding out whether the server wants a key, and what ours may do.

import { forgetUser, onStored, remember } from "../lib/store.js";
import { call, get, isExpiry, session } from "./api.js";

export async function connect(signal) {
  const { auth: needsKey } = await get("v1/cluster/auth", signal);
  const { key } = session.state;
  session.set({ needsKey, role: needsKey ? await roleOf(key).catch(noneIfExpired) : "admin" });
}

/** Gives whether the server knows the key, and throws for one that has expired. */
export async function signIn(key, onThisDevice) {
  const role = await roleOf(key);
  if (role === "none") return false;
  for (const area of ["sessionStorage", "localStorage"]) remember(area, "key", null);
  remember(onThisDevice ? "localStorage" : "sessionStorage", "key", key);
  session.set({ key, role, needsKey: true, expiry: null });
  return true;
}

/** An expired key works again once it has been renewed. */
export async function noticeRenewal(signal) {
  const { key, expiry } = session.state;
  if (!expiry) return;
  const role = await roleOf(key).catch(noneIfExpired);
  if (role !== "none" && !signal.aborted) session.set({ role, expiry: null });
}

/** The last key can be revoked from elsewhere, and no request then fails to say so. */
export async function noticeKeyless(signal) {
  const { key } = session.state;
  const { auth: needsKey } = await get("v1/cluster/auth", signal);
  if (!needsKey && key === session.state.key) session.set({ needsKey, role: "admin" });
}

/** In every tab of this browser. */
export function signOut() {
  forgetUser();
  leave();
}

function leave() {
  session.set({ key: null, role: "none" });
  location.reload(); // which forgets the conversation too
}

onStored("signedOut", leave);

async function roleOf(key) {
  if (!key) return "none";
  try {
    await call("GET", "v1/keys", { key });
  } catch (error) {
    if (error.status === 401 && !isExpiry(error)) return "none";
    if (error.code === "insufficient_role") return "chat";
    if (error.code !== "supervisor_unreachable") throw error; // with that, the key was let through
  }
  return "admin";
}

function noneIfExpired(error) {
  if (!isExpiry(error)) throw error;
  return "none";
}
