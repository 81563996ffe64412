import * as grpc from "@grpc/grpc-js";
import { Rejected, Unavailable } from "./errors.js";
import type { TraceContext } from "./trace.js";

/** The contents of PEM files, not their paths. */
export interface TlsOptions {
  /** Trusted in place of the usual authorities. */
  ca?: string | Uint8Array;
  /** The client's certificate chain. Needs `key`. */
  cert?: string | Uint8Array;
  key?: string | Uint8Array;
}

const RPC_DEADLINE_MS = 5000;

const CHANNEL_OPTIONS: grpc.ChannelOptions = {
  "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ round_robin: {} }] }),
  "grpc.service_config_disable_resolution": 1,
  "grpc.dns_min_time_between_resolutions_ms": 1000,
  // The default grows to two minutes, long past the retry time.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.keepalive_time_ms": 10_000,
  "grpc.keepalive_timeout_ms": RPC_DEADLINE_MS,
  "grpc.enable_channelz": 0,
};

const TRANSIENT = new Set<number>([
  grpc.status.UNAVAILABLE,
  grpc.status.DEADLINE_EXCEEDED,
  grpc.status.CANCELLED,
  grpc.status.UNKNOWN,
  grpc.status.INTERNAL,
  grpc.status.ABORTED,
]);

/** The error for a gRPC status, whether a whole RPC or one call in a Batch got it. */
export function statusError(code: number, reason: string, message: string): Error {
  const name = reason || (grpc.status[code] ?? "UNKNOWN");
  return TRANSIENT.has(code)
    ? new Unavailable(`onceward is unavailable (${name}): ${message}`)
    : new Rejected(`onceward refused the call (${name}): ${message}`, name);
}

/** Unary calls, balanced over every address of the service's name. */
export class Channel {
  readonly #client: grpc.Client;
  readonly #metadata = new grpc.Metadata();
  #closed = false;

  constructor(url: string, token: string, tls: TlsOptions | undefined) {
    const { target, secure } = parseUrl(url);
    if (tls && !secure) throw new TypeError("The tls option needs an https:// url.");
    if (!/^[!-~]*$/.test(token)) throw new TypeError("The token must be visible ASCII.");
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
    const credentials = secure
      ? grpc.credentials.createSsl(pem("ca", tls), pem("key", tls), pem("cert", tls))
      : grpc.credentials.createInsecure();
    this.#client = new grpc.Client(target, credentials, CHANNEL_OPTIONS);
  }

  get closed(): boolean {
    return this.#closed;
  }

  call<Reply>(
    method: string,
    request: Uint8Array,
    decode: (bytes: Buffer) => Reply,
    trace?: TraceContext,
    waitMs = 0,
  ): Promise<Reply> {
    return new Promise((resolve, reject) => {
      if (this.#closed) throw new Unavailable("The client is closed.");
      const metadata = this.#metadata.clone();
      if (trace) metadata.set("traceparent", trace.traceparent);
      if (trace?.tracestate) metadata.set("tracestate", trace.tracestate);
      this.#client.makeUnaryRequest(
        `/onceward.v1.IdempotencyService/${method}`,
        (bytes: Uint8Array) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length),
        decode,
        request,
        metadata,
        { deadline: Date.now() + RPC_DEADLINE_MS + Math.ceil(waitMs) },
        (error, reply) => {
          if (!error) return resolve(reply as Reply);
          const reason = error.metadata.get("onceward-reason").join();
          reject(statusError(error.code, reason, error.details));
        },
      );
    });
  }

  close(): void {
    this.#closed = true;
    this.#client.close();
  }
}

function parseUrl(text: string): { target: string; secure: boolean } {
  const full = /^[^/]+:\d+$/.test(text) ? `http://${text}` : text;
  const url = URL.canParse(full) ? new URL(full) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.href !== `${url.origin}/`) {
    throw new TypeError("The url must be host:port, http://host:port or https://host:port.");
  }
  const secure = url.protocol === "https:";
  return { target: `dns:${url.hostname}:${url.port || (secure ? 443 : 80)}`, secure };
}

function pem(name: keyof TlsOptions, tls: TlsOptions | undefined): Buffer | null {
  if (tls?.[name] === undefined) return null;
  const bytes = Buffer.from(tls[name]);
  if (!bytes.includes("-----BEGIN")) {
    throw new TypeError(`tls.${name} must be the contents of a PEM file, not its path.`);
  }
  return bytes;
}
