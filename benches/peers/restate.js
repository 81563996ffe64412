// restate.js PORT: the service that Restate invokes. Its answer is its input, repeated to 256 bytes.
import { createServer } from "node:http2";
import { createEndpointHandler, handlers, serde, service } from "@restatedev/restate-sdk";

const cycle = handlers.handler({ input: serde.binary, output: serde.binary }, async (_, key) =>
  Buffer.alloc(256, key),
);
const services = [service({ name: "bench", handlers: { cycle } })];
createServer(createEndpointHandler({ services })).listen(Number(process.argv[2]), "127.0.0.1");
