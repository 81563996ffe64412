/** Turns a result into the bytes that are stored, and back. */
export interface Codec<T> {
  encode(value: T): Uint8Array;
  decode(bytes: Buffer): T;
}

/** What a `T` is after a trip through JSON: a `Date` is a string, and nothing is `null`. */
export type Jsonified<T> = unknown extends T
  ? T
  : T extends { toJSON(): infer Json }
    ? Json
    : T extends object
      ? { [K in keyof T]: Jsonified<Exclude<T[K], undefined>> | Extract<T[K], undefined> }
      : T extends void
        ? null
        : T;

export const jsonCodec: Codec<unknown> = {
  encode: (value) => Buffer.from(toJson(value ?? null)),
  decode: (bytes) => (bytes.length === 0 ? null : JSON.parse(utf8.decode(bytes))),
};

const utf8 = new TextDecoder("utf-8", { fatal: true });

/** Like `JSON.stringify`, but refuses what that would flatten, such as every Map to `{}`. */
export function toJson(value: unknown): string {
  const text: string | undefined = JSON.stringify(value, refuseLoss);
  if (text === undefined) throw new TypeError(`JSON can't hold a ${typeof value}.`);
  return text;
}

function refuseLoss(_name: string, value: unknown): unknown {
  if (typeof value === "number" && !Number.isFinite(value)) {
    throw new TypeError(`JSON can't hold ${value}.`);
  }
  if (typeof value === "object" && value !== null && !Array.isArray(value)) {
    const kind = Object.prototype.toString.call(value);
    if (kind !== "[object Object]") throw new TypeError(`JSON can't hold ${kind}.`);
  }
  return value;
}
