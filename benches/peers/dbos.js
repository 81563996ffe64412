// dbos.js URL WARM_UP_SECONDS SECONDS CALLERS...: prints a line of JSON for each number of callers.
// DBOS is a library, so the callers live in its process, which stays warm from one to the next.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { DBOS } from "@dbos-inc/dbos-sdk";

const [url, warmUpSeconds, seconds, ...callerCounts] = process.argv.slice(2);
const answer = (key) => key.padEnd(256, key);
const workflow = DBOS.registerWorkflow(async (key) => answer(key), { name: "cycle" });
const invoke = (id, key) => DBOS.withNextWorkflowID(id, () => workflow(key));

async function measure(callers, duration) {
  const times = [];
  const started = performance.now();
  async function caller() {
    for (let now = started; now < started + duration * 1000; now = performance.now()) {
      const key = randomUUID();
      assert.equal(await invoke(key, key), answer(key));
      times.push(performance.now() - now);
    }
  }
  await Promise.all(Array.from({ length: callers }, caller));
  const elapsed = (performance.now() - started) / 1000;
  times.sort((a, b) => a - b);
  return {
    callers,
    cycles: times.length,
    cycles_per_second: times.length / elapsed,
    p50_ms: times[Math.floor(times.length * 0.5)],
    p99_ms: times[Math.floor(times.length * 0.99)],
  };
}

DBOS.setConfig({
  name: "bench",
  systemDatabaseUrl: url,
  systemDatabasePoolSize: 32,
  enableOTLP: false,
  logLevel: "error",
});
await DBOS.launch();
await invoke("repeated", "first");
assert.equal(await invoke("repeated", "second"), answer("first"));
await measure(64, Number(warmUpSeconds));
for (const callers of callerCounts) {
  console.log(JSON.stringify(await measure(Number(callers), Number(seconds))));
}
await DBOS.shutdown();
