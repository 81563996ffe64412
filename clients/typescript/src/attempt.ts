import { checkText, toMs } from "./checks.js";
import type { Delivery } from "./delivery.js";
import { digest } from "./digest.js";
import { LeaseLost, Rejected, Retryable, Unavailable } from "./errors.js";
import { type Acquired, FailureKind } from "./generated/onceward/v1/idempotency.js";
import type { KeyId, StoredResponse } from "./generated/onceward/v1/types.js";
import type { TraceContext } from "./trace.js";

/** What the work knows about its hold on the key. */
export interface Attempt {
  /** Counts from 1. */
  readonly number: number;
  /** Grows with every attempt on the key, so that a store can refuse an older attempt's write. */
  readonly fencingToken: number;
  /** The last checkpoint of this or an earlier attempt. Empty if there is none. */
  readonly lastCheckpoint: Buffer;
  /** Aborts when the lease is lost, or when the caller's own signal aborts. */
  readonly signal: AbortSignal;
  /** Saves up to 4 KiB for later attempts, and resolves once that is durable. */
  checkpoint(data: string | Uint8Array): Promise<void>;
  /** A key for a downstream call that is the same on every attempt. */
  childKey(name: string): string;
}

export type Ending = "completed" | "failed" | "released" | "in-doubt";

/** Who is calling about which key. */
export interface Holder {
  id: KeyId;
  attemptId: string;
  trace: TraceContext | undefined;
}

export const MAX_RESPONSE_BYTES = 1024 * 1024;
const MAX_REASON_BYTES = 1024;
const MIN_RENEWAL_MS = 10;

const FAILURE_KINDS = {
  failed: FailureKind.PERMANENT,
  released: FailureKind.RETRYABLE,
  "in-doubt": FailureKind.IN_DOUBT,
};

/** When each `Retryable` last passed out of a guarded call. */
const passedAt = new WeakMap<Retryable, number>();

export function notePassing(error: unknown): void {
  if (error instanceof Retryable) passedAt.set(error, performance.now());
}

export function meansLeaseLost(error: unknown): boolean {
  return (
    error instanceof Rejected &&
    ["LEASE_LOST", "ATTEMPT_ENDED", "ALREADY_FINISHED"].includes(error.reason)
  );
}

/** An acquired key. It renews its lease until `finish`, which must be called exactly once. */
export class HeldAttempt implements Attempt {
  readonly number: number;
  readonly fencingToken: number;
  lastCheckpoint: Buffer;
  /** This attempt took over a key in doubt. */
  readonly recovering: boolean;
  /** Set once earlier attempts no longer matter: nothing was found, or the work may be rerun. */
  doubtCleared = false;
  lost = false;

  readonly #delivery: Delivery;
  readonly #holder: Holder;
  readonly #renewalMs: number;
  readonly #startedAt = performance.now();
  readonly #abort = new AbortController();
  #timer: NodeJS.Timeout | undefined;
  #state: "working" | "finishing" | "finished" = "working";
  #checkpointsSent = 0;
  #checkpointSaved = 0;

  constructor(delivery: Delivery, holder: Holder, acquired: Acquired, sentAt: number) {
    this.number = acquired.attemptNumber;
    this.fencingToken = acquired.fencingToken;
    this.lastCheckpoint = acquired.checkpoint;
    this.recovering = acquired.recovering;
    this.#delivery = delivery;
    this.#holder = holder;
    this.#renewalMs = Math.max(toMs(acquired.lease) / 3, MIN_RENEWAL_MS);
    delivery.retain();
    this.#scheduleRenewal(sentAt + this.#renewalMs - performance.now());
  }

  get signal(): AbortSignal {
    return this.#abort.signal;
  }

  /** A `Retryable` from a guarded call inside the work speaks for that call's key alone. */
  isOwnRetryable(error: unknown): boolean {
    return error instanceof Retryable && (passedAt.get(error) ?? 0) < this.#startedAt;
  }

  cancel(reason: unknown): void {
    this.#abort.abort(reason);
  }

  // These two are arrow functions so that the work can destructure its attempt.
  readonly childKey = (name: string): string => {
    const { namespace, tenant, operation, key } = this.#holder.id;
    const parts = [namespace || "default", tenant, operation, key, checkText("name", name)];
    return digest(parts).slice(0, 32);
  };

  readonly checkpoint = async (data: string | Uint8Array): Promise<void> => {
    const checkpoint = Buffer.from(data);
    const sequence = ++this.#checkpointsSent;
    await this.#delivery.resend(() => this.#extend(checkpoint, sequence));
    if (sequence > this.#checkpointSaved) {
      this.#checkpointSaved = sequence;
      this.lastCheckpoint = checkpoint;
    }
  };

  /**
   * Stores how the attempt ended, and tells whether that is durable yet. A write that fails in
   * transit goes on in the background. Throws only `LeaseLost`.
   */
  async finish(
    ending: Ending,
    reason: string,
    response?: Partial<StoredResponse>,
  ): Promise<boolean> {
    this.#state = "finishing";
    const { id, attemptId, trace } = this.#holder;
    const { transport } = this.#delivery;
    const send = (): Promise<unknown> => {
      if (ending === "completed")
        return transport.call("complete", { id, attemptId, response }, trace);
      const kind = FAILURE_KINDS[ending];
      const doubtCleared = ending === "released" && this.doubtCleared;
      const request = { id, attemptId, kind, reason: cut(reason), response, doubtCleared };
      return transport.call("fail", request, trace);
    };
    try {
      await this.#delivery.resend(send);
      return true;
    } catch (error) {
      if (meansLeaseLost(error)) throw new LeaseLost({ cause: error });
      const what = `recording a key of ${id.operation} as ${ending}`;
      if (error instanceof Unavailable) void this.#delivery.inBackground(what, send);
      else this.#delivery.report(`Gave up ${what}`, error);
      return false;
    } finally {
      this.#state = "finished";
      clearTimeout(this.#timer);
      this.#delivery.release();
    }
  }

  #scheduleRenewal(delayMs: number): void {
    this.#timer = setTimeout(() => this.#renew(), Math.max(delayMs, 0));
  }

  #renew(): void {
    if (this.lost || this.#delivery.transport.channel.closed) return;
    // On a fixed beat: a renewal that hangs until its deadline must not hold up the next.
    this.#scheduleRenewal(this.#renewalMs);
    const send = async (): Promise<void> => {
      if (this.#state !== "finished") await this.#extend();
    };
    // Only the server's answer loses a lease, and #extend acts on that.
    this.#delivery.resend(send, this.#renewalMs).catch(() => {});
  }

  async #extend(checkpoint?: Buffer, checkpointSequence?: number): Promise<void> {
    const { id, attemptId, trace } = this.#holder;
    try {
      const request = { id, attemptId, checkpoint, checkpointSequence };
      await this.#delivery.transport.call("extend", request, trace);
    } catch (error) {
      if (!meansLeaseLost(error)) throw error;
      const lost = new LeaseLost({ cause: error });
      // A renewal that arrives just after this attempt's own Complete is refused too.
      if (this.#state === "working") {
        this.lost = true;
        this.cancel(lost);
      }
      throw lost;
    }
  }
}

/** Cuts text to the limit of a reason, between characters. */
function cut(text: string): string {
  return text.slice(0, new TextEncoder().encodeInto(text, new Uint8Array(MAX_REASON_BYTES)).read);
}
