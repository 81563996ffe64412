import { context, isSpanContextValid, trace } from "@opentelemetry/api";

/** W3C trace context. */
export interface TraceContext {
  traceparent: string;
  tracestate?: string | undefined;
}

/** The active OpenTelemetry span, if the application has one. */
export function activeTrace(): TraceContext | undefined {
  const span = trace.getSpanContext(context.active());
  if (!span || !isSpanContextValid(span)) return undefined;
  const flags = span.traceFlags.toString(16).padStart(2, "0");
  return parseTrace(`00-${span.traceId}-${span.spanId}-${flags}`, span.traceState?.serialize());
}

/** Drops what is malformed: a bad header must not fail the call that carries it. */
export function parseTrace(traceparent: unknown, tracestate: unknown): TraceContext | undefined {
  if (typeof traceparent !== "string") return undefined;
  if (!/^[\da-f]{2}-(?!0{32})[\da-f]{32}-[\da-f]{16}-[\da-f]{2}$/.test(traceparent))
    return undefined;
  const usable = typeof tracestate === "string" && /^[ -~]{1,512}$/.test(tracestate);
  return { traceparent, tracestate: usable ? tracestate : undefined };
}

export function traceId({ traceparent }: TraceContext): string {
  return traceparent.slice(3, 35);
}
