import type { OutgoingHttpHeaders } from "node:http";
import { Readable } from "node:stream";
import type { FastifyPluginAsync, FastifyReply, FastifyRequest, RouteHandlerMethod } from "fastify";
import { fastifyPlugin } from "fastify-plugin";
import type { Attempt } from "../attempt.js";
import { answer, Guard, type HttpOptions, noteThrow } from "./guard.js";
import { peekBody } from "./request.js";
import { setHeaders } from "./response.js";

export type { Answer } from "./response.js";
export type IdempotencyOptions = HttpOptions<FastifyRequest>;

declare module "fastify" {
  interface FastifyRequest {
    /** The attempt that holds this request's key. Unset on a request without a key. */
    onceward?: Attempt;
  }
  interface FastifyContextConfig {
    /** Overrides the plugin's options for this route. `false` leaves the route unguarded. */
    idempotency?: Partial<IdempotencyOptions> | false;
  }
}

const GUARD = Symbol("onceward.guard");
type Guarded = { [GUARD]?: Guard<FastifyRequest> };

const bodies = new WeakMap<FastifyRequest, Buffer>();

const plugin: FastifyPluginAsync<IdempotencyOptions> = async (app, options) => {
  const defaultGuard = new Guard(options);
  const guardFor = (own: Partial<IdempotencyOptions> | undefined): Guard<FastifyRequest> =>
    own ? new Guard({ ...options, ...own }) : defaultGuard;
  app.decorateRequest("onceward", undefined);

  // The handler is wrapped, so the guard comes after every hook that may authenticate.
  app.addHook("onRoute", (route) => {
    const own = route.config?.idempotency;
    if (own === false) return;
    const guard = guardFor(own);
    route.config = Object.assign({}, route.config, { [GUARD]: guard });
    route.handler = guarded(guard, route.handler);
  });

  app.addHook("preParsing", (request, reply, payload, done) => {
    const { config } = request.routeOptions;
    if (request.is404 || config.idempotency === false) return done(null, payload);
    const guard = (config as Guarded)[GUARD];
    if (!(guard ?? guardFor(config.idempotency)).applies(request.raw)) return done(null, payload);
    if (!guard) {
      const remedy = "await app.register(idempotency, ...) before declaring it";
      return done(
        new Error(`This route is unguarded: ${remedy}, or set config.idempotency to false.`),
      );
    }
    if (!guard.needsBody(request.raw)) return done(null, payload);
    peekBody(payload, guard.maxRequestBytes).then((bytes) => {
      const refusal = guard.refuseLarge(request.raw, bytes);
      if (refusal) return answer({ response: reply.raw, takeOver: () => takeOver(reply) }, refusal);
      bodies.set(request, bytes);
      return done(null, bytes.length > 0 ? payload : Readable.from([]));
    }, done);
  });

  app.addHook("onError", (request, _reply, error, done) => {
    noteThrow(request.raw, error);
    done();
  });
};

/** A plugin that runs a keyed request once and replays its response, for the routes declared after it. */
export const idempotency = fastifyPlugin(plugin, { name: "onceward", fastify: "5.x" });

function guarded(guard: Guard<FastifyRequest>, handler: RouteHandlerMethod): RouteHandlerMethod {
  async function runOnce(
    request: FastifyRequest,
    reply: FastifyReply,
    handle: () => unknown,
  ): Promise<unknown> {
    const contentType = request.headers["content-type"];
    request.onceward = await guard.admit({
      request,
      incoming: request.raw,
      response: reply.raw,
      target: request.originalUrl,
      body: () => ({ contentType, bytes: bodyOf(request) }),
      headers: () => reply.getHeaders() as OutgoingHttpHeaders,
      takeOver: () => takeOver(reply),
    });
    if (!request.onceward) return reply;
    const result = handle();
    // A handler that returns no promise calls `reply.send` in its own time.
    if (result === undefined) return reply;
    const payload = await result;
    // Fastify would send an empty response here, but not once the client has gone.
    const unsent = payload === undefined && !reply.sent && !reply.raw.headersSent;
    return unsent && (request.raw.aborted || request.socket.destroyed) ? reply.send() : payload;
  }

  return function (request, reply) {
    const handle = (): unknown => handler.call(this, request, reply);
    return guard.applies(request.raw) ? runOnce(request, reply, handle) : handle();
  };
}

function bodyOf(request: FastifyRequest): Buffer {
  const bytes = bodies.get(request);
  if (!bytes) throw new Error("The idempotency key was set too late. Set it in an onRequest hook.");
  return bytes;
}

function takeOver(reply: FastifyReply): void {
  setHeaders(reply.raw, reply.getHeaders() as OutgoingHttpHeaders);
  reply.hijack();
}
