import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from "node:http";
import { type Attempt, HeldAttempt } from "../attempt.js";
import { begin, KEY_OPTIONS, type KeyOptions, termsOf } from "../begin.js";
import { checkAmount, checkOptions, checkText } from "../checks.js";
import { Client } from "../client.js";
import { Conflict, InDoubt, InProgress, OncewardError, Retryable, typeOf } from "../errors.js";
import type { Awaitable } from "../run.js";
import { activeTrace, parseTrace } from "../trace.js";
import { type Handled, HeldResponse } from "./hold.js";
import { endingOf } from "./outcome.js";
import { type Body, identify, parseKey } from "./request.js";
import { type Answer, fromReplay, inProgress, problem, send, toStored } from "./response.js";

export interface HttpOptions<Request> extends KeyOptions {
  client: Client;
  /** Names the authenticated caller. `"shared"` lets any caller get any other's response. */
  tenant: "shared" | ((request: Request) => Awaitable<string | number | null | undefined>);
  /** Answers 400 to a request without a key, which otherwise passes unguarded. */
  required?: boolean;
  /** POST and PATCH if unset. */
  methods?: string[];
  /** `http` if unset. */
  operation?: string;
  /** `Idempotency-Key` if unset. */
  keyHeader?: string;
  /** Takes any request with the same key as a repeat, as webhooks need. */
  byKeyAlone?: boolean;
  /** The largest body of a keyed request. 10 MiB if unset. */
  maxRequestBytes?: number;
  /** Looks for the effect of a request in doubt. `null` or `undefined` runs the handler. */
  recover?: (request: Request, attempt: Attempt) => Awaitable<Answer | null | undefined>;
}

/** One request, as a framework presents it to the guard. */
export interface Exchange<Request> {
  request: Request;
  incoming: IncomingMessage;
  response: ServerResponse;
  /** The path and query as the client sent them. */
  target: string;
  body(): Awaitable<Body>;
  /** The response headers that are set so far. */
  headers(): OutgoingHttpHeaders;
  /** Tells the framework that the guard answers by itself. */
  takeOver(): void;
}

const HTTP_OPTIONS: Record<keyof HttpOptions<never>, true> = {
  client: true,
  tenant: true,
  required: true,
  methods: true,
  operation: true,
  keyHeader: true,
  byKeyAlone: true,
  maxRequestBytes: true,
  recover: true,
  ...KEY_OPTIONS,
};

const DEFAULT_MAX_REQUEST_BYTES = 10 * 1024 * 1024;
const MAX_REQUEST_BYTES = 512 * 1024 * 1024;

const holds = new WeakMap<IncomingMessage, HeldResponse>();

/** Tells the guard, if the request has one, that its handler threw. */
export function noteThrow(incoming: IncomingMessage, error: unknown): void {
  holds.get(incoming)?.noteThrow(error);
}

/** The HTTP behaviour that Express and Fastify share. */
export class Guard<Request> {
  readonly maxRequestBytes: number;
  readonly #options: HttpOptions<Request>;
  readonly #terms: ReturnType<typeof termsOf>;
  readonly #methods: string[];
  readonly #keyHeader: string;
  readonly #operation: string;

  constructor(options: HttpOptions<Request>) {
    checkOptions(options, HTTP_OPTIONS);
    if (!(options.client instanceof Client))
      throw new TypeError("client must be a onceward Client.");
    if (options.tenant !== "shared" && typeof options.tenant !== "function") {
      throw new TypeError('tenant must be a function that names the caller, or "shared".');
    }
    this.maxRequestBytes = options.maxRequestBytes ?? DEFAULT_MAX_REQUEST_BYTES;
    if (checkAmount("maxRequestBytes", this.maxRequestBytes) > MAX_REQUEST_BYTES) {
      throw new RangeError("maxRequestBytes must be at most 512 MiB.");
    }
    this.#options = { ...options };
    this.#terms = termsOf(options);
    this.#methods = (options.methods ?? ["POST", "PATCH"]).map((method) => method.toUpperCase());
    this.#keyHeader = (options.keyHeader ?? "idempotency-key").toLowerCase();
    this.#operation = checkText("operation", options.operation ?? "http");
  }

  applies({ method = "", headers }: IncomingMessage): boolean {
    const keyed = headers[this.#keyHeader] !== undefined;
    return this.#methods.includes(method) && (keyed || Boolean(this.#options.required));
  }

  needsBody({ headers }: IncomingMessage): boolean {
    return headers[this.#keyHeader] !== undefined && !this.#options.byKeyAlone;
  }

  /** The answer to a body that is over the limit. The rest of that body is thrown away. */
  refuseLarge(incoming: IncomingMessage, bytes: Buffer): Answer | undefined {
    if (bytes.length <= this.maxRequestBytes) return undefined;
    incoming.resume();
    return problem("request-too-large", `The limit is ${this.maxRequestBytes} bytes.`);
  }

  /** Gives the attempt if the handler is to run. Otherwise the request has been answered. */
  async admit(exchange: Exchange<Request>): Promise<Attempt | undefined> {
    const { incoming, response } = exchange;
    if (holds.has(incoming)) {
      const error = new Retryable("Two onceward guards apply to this request. Keep one of them.");
      noteThrow(incoming, error);
      throw error;
    }
    const attempt = await this.#begin(exchange);
    if (!(attempt instanceof HeldAttempt)) return answer(exchange, attempt);
    // A timeout may have answered meanwhile. A disconnect discards a body that nobody has parsed.
    if (response.headersSent || isBodyLost(incoming)) {
      await attempt.finish("released", "The handler never ran").catch(() => {});
      return answer(exchange, inProgress(0));
    }

    const { recover, rerun = false } = this.#options;
    let recovering = attempt.recovering && recover !== undefined;
    this.#hold(exchange, (handled) => this.#save(attempt, incoming, handled, recovering));
    if (recovering) {
      try {
        const found = await recover?.(exchange.request, attempt);
        if (found) return answer(exchange, checkAnswer(found));
      } catch (error) {
        noteThrow(incoming, error);
        throw error;
      }
      if (attempt.lost || response.headersSent) return answer(exchange, inProgress(0));
      recovering = false;
      attempt.doubtCleared = true;
    }
    attempt.doubtCleared ||= rerun;
    return attempt;
  }

  async #begin(exchange: Exchange<Request>): Promise<HeldAttempt | Answer> {
    const { client, waitMs = 0 } = this.#options;
    const { headers, method = "" } = exchange.incoming;
    const header = headers[this.#keyHeader];
    if (header === undefined) return problem("key-missing", `Send the ${this.#keyHeader} header.`);
    const key = parseKey(`${header}`);
    if (key === undefined) {
      const detail = `${this.#keyHeader} must be one key of 1 to 255 printable ASCII characters.`;
      return problem("key-invalid", detail);
    }
    const tenant = await this.#tenantOf(exchange.request);
    if (tenant === undefined) {
      return problem("tenant-invalid", "A tenant has 1 to 255 bytes, and no control character.");
    }
    let identity = { fingerprint: "", jsonPayload: "" };
    if (this.needsBody(exchange.incoming)) {
      const body = await exchange.body();
      const refusal = this.refuseLarge(exchange.incoming, body.bytes);
      if (refusal) return refusal;
      identity = identify(method, exchange.target, body);
    }
    const trace = activeTrace() ?? parseTrace(headers.traceparent, headers.tracestate);
    const { namespace, delivery } = client;
    const claim = {
      namespace,
      tenant,
      operation: this.#operation,
      key,
      waitMs,
      trace,
      ...identity,
    };
    try {
      const outcome = await begin(delivery, claim, this.#terms);
      return outcome instanceof HeldAttempt ? outcome : fromReplay(outcome);
    } catch (error) {
      return this.#refusal(error);
    }
  }

  async #tenantOf(request: Request): Promise<string | undefined> {
    if (this.#options.tenant === "shared") return "";
    const named = await this.#options.tenant(request);
    const tenant = Number.isSafeInteger(named) ? `${named}` : named;
    if (typeof tenant !== "string" || Buffer.byteLength(tenant) > 255) return undefined;
    return /^[^\p{Cc}\p{Cs}]+$/u.test(tenant) ? tenant : undefined;
  }

  #refusal(error: unknown): Answer {
    if (error instanceof Conflict) return problem("conflict", "Use a new key for a new request.");
    if (error instanceof InProgress) return inProgress(error.retryAfterMs);
    if (error instanceof InDoubt) {
      const detail =
        "The first request may have had its effect. Don't send it again with a new key.";
      return problem("outcome-unknown", detail);
    }
    if (!(error instanceof OncewardError)) throw error;
    this.#options.client.delivery.report("Answered 503", error);
    return problem("unavailable", "Try again later with the same key.", { "retry-after": "1" });
  }

  #hold(
    exchange: Exchange<Request>,
    save: (handled: Handled) => Promise<Answer | undefined>,
  ): void {
    const { headers } = exchange.incoming;
    const accepted = headers["accept-encoding"];
    // What is stored must suit any later caller. Middleware further out may still compress it.
    headers["accept-encoding"] = "identity";
    const held = new HeldResponse(exchange.response, exchange.headers(), {
      save,
      beforeSend: () => {
        headers["accept-encoding"] = accepted;
      },
      onError: (error) => this.#options.client.delivery.report("Could not send a response", error),
    });
    holds.set(exchange.incoming, held);
  }

  async #save(
    attempt: HeldAttempt,
    incoming: IncomingMessage,
    handled: Handled,
    recovering: boolean,
  ): Promise<Answer | undefined> {
    const { status = 0, headers, body, thrown } = handled;
    let ending = endingOf(handled, attempt, this.#options.rerun ?? false);
    if (recovering && (thrown || ending === "released")) ending = "in-doubt";
    // The refusal may be for want of the body, which the client's repeat will bring.
    if (ending === "failed" && !recovering && isBodyLost(incoming)) ending = "in-doubt";
    const final = ending === "completed" || ending === "failed";
    const unanswered = thrown ? typeOf(thrown.error) : "The response broke off";
    const reason = final || (status && !thrown) ? `HTTP ${status}` : unanswered;
    return attempt.finish(ending, reason, final ? toStored(status, headers, body) : undefined).then(
      () => undefined,
      () => inProgress(0),
    );
  }
}

export function answer(
  exchange: Pick<Exchange<unknown>, "response" | "takeOver">,
  given: Answer,
): undefined {
  if (exchange.response.headersSent) return;
  exchange.takeOver();
  send(exchange.response, given);
}

function checkAnswer(found: Answer): Answer {
  const { status, body = "" } = found;
  if (!Number.isInteger(status) || !(typeof body === "string" || ArrayBuffer.isView(body))) {
    throw new TypeError(
      "recover must give { status, headers, body }, with a string or bytes as body.",
    );
  }
  return found;
}

function isBodyLost(incoming: IncomingMessage): boolean {
  return incoming.readableLength > 0 && (incoming.destroyed || incoming.socket.readable === false);
}
