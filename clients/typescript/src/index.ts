export type { Attempt } from "./attempt.js";
export type { TlsOptions } from "./channel.js";
export { Client, type ClientOptions, newKey, type Rpcs } from "./client.js";
export type { Codec, Jsonified } from "./codec.js";
export {
  Conflict,
  type ErrorCode,
  InDoubt,
  InProgress,
  LeaseLost,
  OncewardError,
  Permanent,
  Rejected,
  ResultOmitted,
  ResultUnreadable,
  Retryable,
  Unavailable,
} from "./errors.js";
export { FailureKind } from "./generated/onceward/v1/idempotency.js";
export {
  type KeyId,
  type KeyRecord,
  KeyState,
  type StoredResponse,
} from "./generated/onceward/v1/types.js";
export type { RunOptions, RunResult, Work } from "./run.js";
