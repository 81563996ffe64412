import { createHash } from "node:crypto";

/** Hex SHA-256 of the parts, each behind its length as four big-endian bytes. */
export function digest(parts: Iterable<string | Uint8Array>): string {
  const hash = createHash("sha256");
  const length = Buffer.alloc(4);
  for (const part of parts) {
    length.writeUInt32BE(Buffer.byteLength(part));
    hash.update(length).update(part);
  }
  return hash.digest("hex");
}
