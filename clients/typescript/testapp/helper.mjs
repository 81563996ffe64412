import { once } from "node:events";
import express from "express";
import { newKey, OncewardError, Permanent, Retryable } from "onceward";
import { ask } from "./ask.mjs";

class Listed extends Error {}

const UNSERIALISABLE = 1n;

async function obey(client, phase, { key, payload = {} }, attempt, caller) {
  for (const name of Object.keys(payload)) delete payload[name];
  for (;;) {
    const step = {
      key,
      phase,
      attempt_number: attempt.number,
      fencing_token: attempt.fencingToken,
      checkpoint: attempt.lastCheckpoint.toString(),
      child_key: attempt.childKey("sms"),
    };
    const order = await ask("/step", JSON.stringify(step), { "content-type": "application/json" });
    switch (order.do) {
      case "return":
        return order.value;
      case "nothing":
        return undefined;
      case "unserialisable":
        return UNSERIALISABLE;
      case "permanent":
        throw new Permanent(order.message, { details: order.details });
      case "retryable":
        throw new Retryable("try again");
      case "nested":
        return client.run({ operation: "nested", key }, () => {
          throw new Retryable("try again");
        });
      case "listed":
        throw new Listed("listed");
      case "checkpoint":
        await attempt.checkpoint(order.data);
        break;
      case "cancel":
        caller.abort();
        throw attempt.signal.reason;
      case "await_lost":
        if (!attempt.signal.aborted) await once(attempt.signal, "abort");
        throw attempt.signal.reason;
      default:
        throw new Error("the work threw");
    }
  }
}

const retryable = (error) => error instanceof Listed;

function describe({ status, value: result, reason: error }) {
  if (status === "fulfilled") {
    return { ...result, value: result.value === UNSERIALISABLE ? null : result.value };
  }
  const code = error instanceof OncewardError ? error.code : "other";
  return { error: code, message: error.message, details: error.details };
}

async function bench(client, { callers, seconds }) {
  const result = "x".repeat(254);
  const times = [];
  const start = performance.now();
  const caller = async () => {
    for (let now = start; now - start < seconds * 1000; now = performance.now()) {
      await client.run(
        { operation: "bench", key: newKey(), payload: { amount: 100 } },
        () => result,
      );
      times.push(performance.now() - now);
    }
  };
  await Promise.all(Array.from({ length: callers }, caller));
  const taken = (performance.now() - start) / 1000;
  const sorted = Float64Array.from(times).sort();
  const quantile = (share) => sorted[Math.floor(share * sorted.length)];
  return { cycles: times.length, seconds: taken, p50_ms: quantile(0.5), p99_ms: quantile(0.99) };
}

export function helperRoutes(client) {
  const json = express.json({ limit: "16mb", type: () => true });
  return express
    .Router()
    .post("/run", json, async ({ body }, response) => {
      const caller = new AbortController();
      const options = {
        operation: body.operation,
        key: body.key,
        tenant: body.tenant,
        payload: body.payload,
        leaseMs: body.lease_ms,
        waitMs: body.wait_ms,
        retentionMs: body.retention_ms,
        rerun: body.rerun,
        recover: body.recover
          ? (attempt) => obey(client, "recover", body, attempt, caller)
          : undefined,
        retryable,
        signal: caller.signal,
      };
      const running = client.run(options, (attempt) => obey(client, "work", body, attempt, caller));
      response.json(describe((await Promise.allSettled([running]))[0]));
    })
    .post("/run-many", json, async ({ body: { operation, keys, concurrency } }, response) => {
      const results = await client.runMany(
        keys.map((key) => ({ operation, key, retryable })),
        (attempt, request) => obey(client, "work", request, attempt),
        { concurrency },
      );
      response.json({ results: results.map(describe) });
    })
    .post("/bench", json, async ({ body }, response) => response.json(await bench(client, body)));
}
