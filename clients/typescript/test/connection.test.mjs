import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import dns from "node:dns";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http2";
import { join } from "node:path";
import { test } from "node:test";
import { context, createTraceState, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { newKey } from "onceward";
import { BIN, connect, eventually, recordOf, scratchFolder, startServer } from "./support.mjs";

const runOnce = (client, key = newKey()) => client.run({ operation: "o", key }, () => 1);

test("TLS with a private authority, a client certificate and a token", async (t) => {
  const folder = scratchFolder();
  const path = (name) => join(folder, name);
  const issue = (name, flags = "") => {
    const command = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=${name} -keyout ${name}.key -out ${name}.pem ${flags}`;
    execFileSync("openssl", command.trim().split(" "), { cwd: folder, stdio: "pipe" });
  };
  const leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
  issue("ca");
  issue("server", `${leaf} -addext subjectAltName=DNS:localhost`);
  issue("client", leaf);
  const auth = ["--auth-file", path("auth.toml")];
  const token = `${execFileSync(BIN, ["token", "create", ...auth, "--name", "n", "--namespace", "default"])}`;
  const { port } = await startServer([
    ...auth,
    ...[
      "--tls-cert",
      path("server.pem"),
      "--tls-key",
      path("server.key"),
      "--tls-client-ca",
      path("ca.pem"),
    ],
  ]);
  t.mock.method(dns.promises, "lookup", async () => [{ address: "127.0.0.1", family: 4 }]);
  const [ca, cert, key] = ["ca.pem", "client.pem", "client.key"].map((name) =>
    readFileSync(path(name)),
  );
  const attempt = (options) =>
    runOnce(connect(t, { url: `https://localhost:${port}`, token, ...options }));

  assert.equal((await attempt({ tls: { ca, cert, key } })).recorded, true);
  await assert.rejects(attempt({ tls: { ca, cert, key }, token: "wrong" }), {
    reason: "UNAUTHENTICATED",
  });
  const refused = (tls) =>
    connect(t, { url: `https://localhost:${port}`, token, tls }).rpc.lookup({});
  await assert.rejects(refused({ ca }), { code: "unavailable" });
  await assert.rejects(refused({ cert, key }), { code: "unavailable", message: /certificate/ });
});

test("calls are spread over every address of a name", async (t) => {
  const first = await startServer();
  const second = await startServer([], `127.0.0.2:${first.port}`);
  const addresses = ["127.0.0.1", "127.0.0.2"].map((address) => ({ address, family: 4 }));
  t.mock.method(dns.promises, "lookup", async () => addresses);
  const balanced = connect(t, { url: `localhost:${first.port}` });
  const direct = [first, second].map(({ url }) => connect(t, { url }));
  await eventually(async () => {
    await balanced.rpc.begin({ id: { operation: "o", key: "spread" } });
    for (const client of direct) assert.ok(await recordOf(client, "spread", "o"));
  });
});

test("the active span goes into the labels and travels with a lone call", async (t) => {
  const span = {
    traceId: "4bf92f3577b34da6a3ce929d0e0e4736",
    spanId: "00f067aa0ba902b7",
    traceFlags: 1,
    traceState: createTraceState("a=b"),
  };
  context.setGlobalContextManager({
    active: () => trace.setSpanContext(ROOT_CONTEXT, span),
    disable() {},
  });
  t.after(() => context.disable());

  const client = connect(t, { url: (await startServer()).url });
  await client.run({ operation: "o", key: "k", labels: { host: "mine" } }, () => 1);
  assert.deepEqual((await recordOf(client, "k", "o")).labels, {
    host: "mine",
    trace_id: span.traceId,
  });

  let seen;
  const listener = createServer((request, response) => {
    seen = request.headers;
    response.writeHead(404).end();
  }).listen(0, "127.0.0.1");
  await once(listener, "listening");
  t.after(() => listener.close());
  await assert.rejects(runOnce(connect(t, { url: `127.0.0.1:${listener.address().port}` })), {
    code: "rejected",
  });
  assert.equal(seen.traceparent, `00-${span.traceId}-${span.spanId}-01`);
  assert.equal(seen.tracestate, "a=b");
});
