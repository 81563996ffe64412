// The server's JSON interface. The token lives in this variable and nowhere else.

const PATIENCE_MS = 15_000;

let token = "";

/** @param {string} text */
export function useToken(text) {
  if (!/^[!-~]*$/.test(text)) throw new Error("A token holds only visible ASCII characters.");
  token = text;
}

/** The server's own answer, as opposed to none. */
export class Refusal extends Error {
  /** @param {string} message @param {string} reason */
  constructor(message, reason) {
    super(message);
    this.reason = reason;
  }
}

/**
 * @param {string} rpc Such as `AdminService/GetStats`.
 * @param {object} request
 * @param {AbortSignal} [signal]
 */
export async function call(rpc, request, signal) {
  const response = await fetch(`/onceward.v1.${rpc}`, {
    method: "POST",
    headers: {
      "content-type": "application/json",
      ...(token && { authorization: `Bearer ${token}` }),
    },
    body: JSON.stringify(request),
    signal: AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), ...(signal ? [signal] : [])]),
  });
  const reason = response.headers.get("onceward-reason");
  if (!response.ok && !reason) throw new Error(`HTTP ${response.status}`);
  const reply = await response.json();
  signal?.throwIfAborted();
  if (reason) throw new Refusal(reply.message, reason);
  return reply;
}

/** @param {Error} error */
export function explain(error) {
  return error instanceof Refusal
    ? `The server refused: ${error.message}.`
    : `No answer from the server: ${error.message}.`;
}

/** @param {string} text */
export function toBase64(text) {
  return btoa(
    Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""),
  );
}

/** @param {string} base64 */
export function textOrBase64(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    return `base64:${base64}`;
  }
}
