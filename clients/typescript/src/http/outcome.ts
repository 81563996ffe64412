import type { Ending, HeldAttempt } from "../attempt.js";
import type { Handled } from "./hold.js";

const RELEASING_STATUSES = new Set([401, 403, 408, 409, 423, 425, 429]);

/** What a handler's response makes of its key. */
export function endingOf(
  { status, override, thrown }: Handled,
  attempt: HeldAttempt,
  rerun: boolean,
): Ending {
  const unknown = rerun ? "released" : "in-doubt";
  if (status === undefined) return unknown;
  const final = status < 400 ? "completed" : "failed";
  if (override !== undefined) {
    const said = override.trim().toLowerCase();
    if (said === "final") return final;
    return said === "retryable" ? "released" : "in-doubt";
  }
  if (attempt.isOwnRetryable(thrown?.error)) return "released";
  if (status < 200 || status >= 500) return unknown;
  const ending = RELEASING_STATUSES.has(status) ? "released" : final;
  // Both frameworks answer with the status of whatever is thrown. A payment provider's 429, thrown
  // after the effect, must not free the key.
  return thrown && ending !== "failed" && !isMeantForClient(thrown.error) ? unknown : ending;
}

/** The mark of `http-errors`, with which Express and Fastify handlers answer by throwing. */
function isMeantForClient(error: unknown): boolean {
  return (error as { expose?: unknown } | null | undefined)?.expose === true;
}
