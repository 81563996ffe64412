import { randomUUID } from "node:crypto";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { HeldAttempt, type Holder, meansLeaseLost } from "./attempt.js";
import { checkAmount, checkText, toDuration, toMs } from "./checks.js";
import type { Delivery } from "./delivery.js";
import { Conflict, InDoubt, InProgress, Rejected, Unavailable } from "./errors.js";
import {
  type BeginRequest,
  type BeginResponse,
  FailureKind,
  type Replay,
} from "./generated/onceward/v1/idempotency.js";
import { KeyState } from "./generated/onceward/v1/types.js";
import { type TraceContext, traceId } from "./trace.js";

/** The options that the helper and the HTTP integrations have in common. */
export interface KeyOptions {
  /** How long the attempt may stay silent before the key is in doubt. 30 s if unset. */
  leaseMs?: number;
  /** How long a finished key is remembered. 24 h if unset. */
  retentionMs?: number;
  /** How long to wait for another attempt that holds the key. */
  waitMs?: number;
  /** The work is safe to repeat: a key in doubt runs again, and an error leaves no doubt. */
  rerun?: boolean;
  /** Hints for whoever must settle the key, 1 KiB in all. `host` and `trace_id` are added. */
  labels?: Record<string, string>;
}

export const KEY_OPTIONS: Record<keyof KeyOptions, true> = {
  leaseMs: true,
  retentionMs: true,
  waitMs: true,
  rerun: true,
  labels: true,
};

export interface Claim {
  namespace: string;
  tenant: string;
  operation: string;
  key: string;
  fingerprint: string;
  jsonPayload: string;
  waitMs: number;
  trace: TraceContext | undefined;
  signal?: AbortSignal | undefined;
}

type Terms = Pick<BeginRequest, "lease" | "retention" | "takeOver" | "labels">;

const MAX_WAIT_MS = 60_000;
const WAIT_PAUSE_MS = 50;
// An outage abandons a Begin for every request. Those must leave room for the results of real work.
const RELEASE_SHARE = 0.5;
const HOST = hostname();

/** Checks the options that decide how a key is held. */
export function termsOf(options: KeyOptions & { recover?: unknown }): Terms {
  const { rerun = false, recover } = options;
  if (typeof rerun !== "boolean") throw new TypeError("rerun must be true or false.");
  if (recover !== undefined && typeof recover !== "function") {
    throw new TypeError("recover must be a function.");
  }
  checkAmount("waitMs", options.waitMs ?? 0);
  return {
    lease: toDuration("leaseMs", options.leaseMs),
    retention: toDuration("retentionMs", options.retentionMs),
    takeOver: rerun || recover !== undefined,
    labels: { host: HOST, ...options.labels },
  };
}

/** Acquires the key or finds its replay. Every other outcome is thrown. */
export async function begin(
  delivery: Delivery,
  claim: Claim,
  terms: Terms,
): Promise<HeldAttempt | Replay> {
  const { namespace, trace, signal } = claim;
  const id = {
    namespace,
    tenant: checkText("tenant", claim.tenant),
    operation: checkText("operation", claim.operation),
    key: checkText("key", claim.key),
  };
  const holder: Holder = { id, attemptId: randomUUID(), trace };
  const request: Partial<BeginRequest> = {
    id,
    attemptId: holder.attemptId,
    fingerprint: checkText("fingerprint", claim.fingerprint),
    jsonPayload: claim.jsonPayload,
    ...terms,
  };
  if (trace) request.labels = { trace_id: traceId(trace), ...terms.labels };
  signal?.throwIfAborted();
  if (delivery.closing) throw new Unavailable("The client is closed.");

  delivery.retain();
  const asking = ask(delivery, request, claim);
  try {
    const { answer, sentAt } = await (signal ? unlessAborted(asking, signal) : asking);
    if (answer.acquired) return new HeldAttempt(delivery, holder, answer.acquired, sentAt);
    return replayOf(answer);
  } catch (error) {
    if (error instanceof Unavailable || signal?.aborted) abandon(delivery, holder, asking);
    throw error;
  } finally {
    delivery.release();
  }
}

/** The first Begin doesn't wait, so that it can share a Batch. */
async function ask(
  delivery: Delivery,
  request: Partial<BeginRequest>,
  { waitMs, trace, signal }: Claim,
): Promise<{ answer: BeginResponse; sentAt: number }> {
  const waitEnd = performance.now() + waitMs;
  const waitLeftMs = (): number => Math.min(Math.max(waitEnd - performance.now(), 0), MAX_WAIT_MS);
  let sentAt = 0;
  let waiting = false;
  const send = (): Promise<BeginResponse> => {
    signal?.throwIfAborted();
    sentAt = performance.now();
    if (waiting) request.wait = toDuration("waitMs", waitLeftMs());
    return delivery.transport.call("begin", request, trace);
  };
  for (;;) {
    const answer = await delivery.resend(send, delivery.retryMs + (waiting ? waitLeftMs() : 0));
    if (!answer.inProgress || waitLeftMs() === 0 || delivery.closing) return { answer, sentAt };
    // A server may end a wait early, as when it drains.
    if (waiting) await sleep(Math.min(WAIT_PAUSE_MS, waitLeftMs()));
    waiting = true;
  }
}

function replayOf({ replay, conflict, inProgress, inDoubt }: BeginResponse): Replay {
  if (replay?.state === KeyState.COMPLETED || replay?.state === KeyState.FAILED) return replay;
  if (conflict) throw new Conflict();
  if (inProgress) throw new InProgress(toMs(inProgress.retryAfter));
  if (inDoubt) throw new InDoubt(inDoubt.attemptNumber, inDoubt.checkpoint, inDoubt.reason);
  throw new Rejected("Begin's outcome is unknown to this client. Upgrade it.", "UNKNOWN_OUTCOME");
}

/** Frees a key that an unanswered Begin may have acquired. No work ran under that attempt. */
function abandon(
  delivery: Delivery,
  { id, attemptId, trace }: Holder,
  asking: Promise<unknown>,
): void {
  const request = {
    id,
    attemptId,
    kind: FailureKind.RETRYABLE,
    reason: "The caller gave up on Begin",
  };
  const release = async (): Promise<void> => {
    // A Fail that overtook the Begin would find nothing to release.
    await Promise.allSettled([asking]);
    await delivery.transport.call("fail", request, trace).catch((error) => {
      if (!meansLeaseLost(error)) throw error;
    });
  };
  void delivery.inBackground(`releasing a key of ${id.operation}`, release, RELEASE_SHARE);
}

function unlessAborted<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const onAbort = (): void => reject(signal.reason);
    signal.addEventListener("abort", onAbort);
    promise.then(resolve, reject).finally(() => signal.removeEventListener("abort", onAbort));
  });
}
