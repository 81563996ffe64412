import type { Duration } from "./generated/google/protobuf/duration.js";

/** A misspelt `tenant` or `payload` would otherwise merge requests without a word. */
export function checkOptions<T extends object>(options: T, known: Record<keyof T, true>): void {
  if (typeof options !== "object" || options === null) {
    throw new TypeError("The options must be an object.");
  }
  for (const name of Object.keys(options)) {
    if (!Object.hasOwn(known, name)) {
      throw new TypeError(`Unknown option "${name}". Known: ${Object.keys(known).join(", ")}.`);
    }
  }
}

/** UTF-8 turns every lone surrogate into U+FFFD, which would merge different keys. */
export function checkText(name: string, value: unknown): string {
  if (typeof value !== "string" || !value.isWellFormed()) {
    throw new TypeError(`${name} must be a string of well-formed Unicode.`);
  }
  return value;
}

export function checkAmount(name: string, value: number): number {
  if (typeof value !== "number" || !(value >= 0 && value <= Number.MAX_SAFE_INTEGER)) {
    throw new RangeError(`${name} must be a finite number, and not negative.`);
  }
  return value;
}

export function toDuration(name: string, ms: number | undefined): Duration | undefined {
  if (ms === undefined) return undefined;
  checkAmount(name, ms);
  return { seconds: Math.trunc(ms / 1000), nanos: Math.trunc((ms % 1000) * 1e6) };
}

export function toMs(duration: Duration | undefined): number {
  return duration ? duration.seconds * 1000 + duration.nanos / 1e6 : 0;
}
