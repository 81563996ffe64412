import { type Attempt, HeldAttempt, MAX_RESPONSE_BYTES, notePassing } from "./attempt.js";
import { begin, KEY_OPTIONS, type KeyOptions, termsOf } from "./begin.js";
import { checkOptions } from "./checks.js";
import { type Codec, jsonCodec, toJson } from "./codec.js";
import type { Delivery } from "./delivery.js";
import { LeaseLost, Permanent, ResultOmitted, ResultUnreadable, typeOf } from "./errors.js";
import type { Replay } from "./generated/onceward/v1/idempotency.js";
import { KeyState, type StoredResponse } from "./generated/onceward/v1/types.js";
import { activeTrace } from "./trace.js";

export type Awaitable<T> = T | PromiseLike<T>;
export type Work<T> = (attempt: Attempt) => Awaitable<T>;

export interface RunOptions<T = unknown> extends KeyOptions {
  /** The kind of command, such as `orders.create`. */
  operation: string;
  key: string;
  /** The end user or business, so that two of them can pick the same key. */
  tenant?: string;
  /** The request, as any JSON value. A repeat with another one throws `Conflict`. */
  payload?: unknown;
  /** Stands for a request that isn't JSON. Up to 255 bytes. */
  fingerprint?: string;
  /** Looks for the effect of an attempt in doubt. `null` or `undefined` means "nothing found". */
  recover?: Work<NoInfer<T> | null | undefined>;
  /** Says that an error of the work left nothing half done, as `Retryable` does. */
  retryable?: (error: unknown) => boolean;
  /** Stores the result as something other than JSON. */
  codec?: Codec<T>;
  /** Cancels the call. Work that has started sees it as `attempt.signal`. */
  signal?: AbortSignal;
}

export interface RunResult<T> {
  value: T;
  /** An earlier call stored the value. */
  replayed: boolean;
  /** False if the work is done but the service has not confirmed storing its result. */
  recorded: boolean;
}

const RUN_OPTIONS: Record<keyof RunOptions, true> = {
  operation: true,
  key: true,
  tenant: true,
  payload: true,
  fingerprint: true,
  recover: true,
  retryable: true,
  codec: true,
  signal: true,
  ...KEY_OPTIONS,
};

const DEFAULT_WAIT_MS = 10_000;
const OMITTED = { bodyOmitted: true };

export async function run<T>(
  delivery: Delivery,
  namespace: string,
  given: RunOptions<T>,
  work: Work<T>,
): Promise<RunResult<T>> {
  checkOptions(given, RUN_OPTIONS);
  if (typeof work !== "function") throw new TypeError("The work must be a function.");
  const options = { ...given };
  const { operation, key, tenant = "", fingerprint = "", waitMs = DEFAULT_WAIT_MS } = options;
  const { signal, codec = jsonCodec as Codec<T> } = options;
  const jsonPayload = options.payload === undefined ? "" : toJson(options.payload);
  const trace = activeTrace();
  const claim = {
    namespace,
    tenant,
    operation,
    key,
    fingerprint,
    jsonPayload,
    waitMs,
    trace,
    signal,
  };

  const attempt = await begin(delivery, claim, termsOf(options));
  if (!(attempt instanceof HeldAttempt)) {
    return { value: replayed(attempt, codec), replayed: true, recorded: true };
  }

  let value: T = await perform(attempt, options, work);
  let response: Partial<StoredResponse> = OMITTED;
  try {
    const body = Buffer.from(codec.encode(value));
    // The first caller gets what a replay will. The copy keeps it from changing a pending write.
    value = codec.decode(Buffer.from(body));
    response = storable(body);
  } catch (error) {
    delivery.report(`A result of ${operation} was omitted`, error);
  }
  return { value, replayed: false, recorded: await attempt.finish("completed", "", response) };
}

/** Gets the value from `recover` or the work. On an error, it finishes the attempt. */
async function perform<T>(attempt: HeldAttempt, options: RunOptions<T>, work: Work<T>): Promise<T> {
  const { recover, rerun = false, signal } = options;
  const cancel = (): void => attempt.cancel(signal?.reason);
  let phase: "between" | "recover" | "work" = "between";
  try {
    signal?.addEventListener("abort", cancel);
    signal?.throwIfAborted();
    if (attempt.recovering && recover) {
      phase = "recover";
      const found = await recover(attempt);
      if (found !== undefined && found !== null) return found;
      phase = "between";
      attempt.doubtCleared = true;
      attempt.signal.throwIfAborted();
    }
    attempt.doubtCleared ||= rerun;
    phase = "work";
    return await work(attempt);
  } catch (error) {
    if (phase !== "between" && error instanceof Permanent) {
      await attempt.finish("failed", error.message, storedRefusal(error));
      throw error;
    }
    const harmless =
      phase === "between" ||
      (phase === "work" && (attempt.isOwnRetryable(error) || isRetryable(error, options)));
    notePassing(error);
    await attempt.finish(harmless ? "released" : "in-doubt", typeOf(error)).catch(() => {
      attempt.lost = true;
    });
    throw attempt.lost && !(error instanceof LeaseLost) ? new LeaseLost({ cause: error }) : error;
  } finally {
    signal?.removeEventListener("abort", cancel);
  }
}

function isRetryable(
  error: unknown,
  { rerun, retryable }: Pick<RunOptions, "rerun" | "retryable">,
): boolean {
  try {
    // Exactly true: a promise, or an error class called by mistake, is truthy too.
    return rerun || retryable?.(error) === true;
  } catch {
    return false;
  }
}

function storable(body: Buffer): Partial<StoredResponse> {
  if (body.length > MAX_RESPONSE_BYTES)
    throw new RangeError(`${body.length} bytes are over 1 MiB.`);
  return { body };
}

function storedRefusal({ message, details }: Permanent): Partial<StoredResponse> {
  try {
    return storable(Buffer.from(toJson({ message, details })));
  } catch {
    return OMITTED;
  }
}

function replayed<T>({ state, response, reason }: Replay, codec: Codec<T>): T {
  const body = response?.body ?? Buffer.alloc(0);
  if (state === KeyState.FAILED) throw replayedRefusal(body, reason);
  if (response?.bodyOmitted) throw new ResultOmitted();
  try {
    return codec.decode(body);
  } catch (cause) {
    throw new ResultUnreadable({ cause });
  }
}

function replayedRefusal(body: Buffer, reason: string): Permanent {
  try {
    const { message, details } = JSON.parse(body.toString());
    if (typeof message === "string") return new Permanent(message, { details });
  } catch {
    // An operator's verdict may have any body, or none.
  }
  return new Permanent(reason);
}
