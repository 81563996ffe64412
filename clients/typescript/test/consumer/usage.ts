// Compiled against the installed tarball, both as an ES module and as CommonJS.
import express from "express";
import { fastify } from "fastify";
import type { Client, Codec } from "onceward";
import { idempotency as middleware } from "onceward/express";
import { idempotency as plugin } from "onceward/fastify";

export async function use(client: Client, codec: Codec<Date>): Promise<unknown[]> {
  const key = { operation: "o", key: "k" };
  const { value } = await client.run(
    { ...key, recover: async (attempt) => (attempt.number > 2 ? null : { at: new Date() }) },
    () => ({
      at: new Date(),
    }),
  );
  const text: string = value.at;
  // @ts-expect-error A date comes back from JSON as a string.
  const wrong: Date = value.at;
  const date: Date = (await client.run({ ...key, codec }, () => new Date())).value;
  const nothing: null = (await client.run(key, async () => {})).value;
  const [first] = await client.runMany(
    [{ ...key, recover: async () => null }],
    (_attempt, request) => request.key.length,
  );
  const length: number = first?.status === "fulfilled" ? first.value.value : 0;

  const guard = middleware({ client, tenant: (request) => request.get("x-user") });
  express().post("/", guard, (request, response) => response.json(request.onceward?.number));
  // @ts-expect-error The tenant must be chosen.
  middleware({ client });

  const app = fastify();
  await app.register(plugin, { client, tenant: (request) => request.ip });
  app.post(
    "/",
    { config: { idempotency: { rerun: true } } },
    (request) => request.onceward?.number,
  );
  return [text, wrong, date, nothing, length];
}
