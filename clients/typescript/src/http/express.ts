import type { IncomingMessage } from "node:http";
import type { ErrorRequestHandler, Request, RequestHandler } from "express";
import type { Attempt } from "../attempt.js";
import { toJson } from "../codec.js";
import { Guard, type HttpOptions, noteThrow } from "./guard.js";
import { type Body, mediaType, peekBody } from "./request.js";

export type { Answer } from "./response.js";
export type IdempotencyOptions = HttpOptions<Request>;

declare global {
  namespace Express {
    interface Request {
      /** The attempt that holds this request's key. Unset on a request without a key. */
      onceward?: Attempt;
    }
  }
}

/** Middleware that runs a keyed request once and replays its response. Put it after authentication. */
export function idempotency(options: IdempotencyOptions): RequestHandler {
  const guard = new Guard(options);
  return (request, response, next) => {
    if (!guard.applies(request)) return next();
    const admitting = guard.admit({
      request,
      incoming: request,
      response,
      target: request.originalUrl,
      body: () => bodyOf(request, guard.maxRequestBytes),
      headers: () => response.getHeaders(),
      takeOver: () => {},
    });
    admitting.then((attempt) => {
      if (!attempt) return;
      request.onceward = attempt;
      watchRoutes(request);
      next();
    }, next);
  };
}

/** The body's own bytes where they can be had, or else what a parser made of them. */
async function bodyOf(request: Request & { rawBody?: unknown }, limit: number): Promise<Body> {
  const contentType = request.headers["content-type"];
  if (!hasBody(request)) return { contentType, bytes: Buffer.alloc(0) };
  if (!request.readableDidRead && !request.readableEnded) {
    return { contentType, bytes: await peekBody(request, limit) };
  }
  const { rawBody, body } = request;
  for (const kept of [rawBody, body]) {
    if (Buffer.isBuffer(kept)) return { contentType, bytes: kept };
  }
  // Different requests would pass for one if `body` lacks what was sent: uploaded files are kept
  // elsewhere, and Express 4 leaves `{}` for a type that no parser took.
  const type = mediaType(contentType);
  const json = body === undefined ? undefined : toJson(body);
  const placeholder = json === "{}" && !/(json|urlencoded)$/.test(type?.subtype ?? "");
  if (json === undefined || placeholder || type?.type === "multipart") {
    throw new Error("The request's body was read already. Put idempotency() before what reads it.");
  }
  if (hasUnsafeInteger(body)) {
    throw new Error(
      "The body parser may have rounded a number beyond 2^53, so the request can't be compared. " +
        "Put idempotency() before the parser, or keep the bytes in req.rawBody.",
    );
  }
  return { contentType: "application/json", bytes: Buffer.from(json) };
}

function hasUnsafeInteger(value: unknown): boolean {
  if (typeof value === "number") return Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return typeof value === "object" && value !== null && Object.values(value).some(hasUnsafeInteger);
}

function hasBody({ headers }: IncomingMessage): boolean {
  return headers["transfer-encoding"] !== undefined || Number(headers["content-length"]) > 0;
}

type Route = Record<string, (handler: ErrorRequestHandler) => void>;

const watchedMethods = new WeakMap<Route, Set<string>>();

const onRouteError: ErrorRequestHandler = (error, request, _response, next) => {
  noteThrow(request, error);
  next(error);
};

/** Express shows an error only to handlers that come later, so each route gets one at its end. */
function watchRoutes(request: Request): void {
  let current: Route | undefined;
  const set = (route: Route | undefined): void => {
    current = route;
    if (!route) return;
    const method = request.method.toLowerCase();
    const methods = watchedMethods.get(route) ?? new Set();
    if (methods.has(method)) return;
    watchedMethods.set(route, methods.add(method));
    route[method]?.(onRouteError);
  };
  set(request.route);
  Object.defineProperty(request, "route", {
    get: () => current,
    set,
    enumerable: true,
    configurable: true,
  });
}
