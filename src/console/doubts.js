// The table of keys in doubt.

import { call } from "./api.js";
import { resolveButton } from "./resolve.js";
import { byId, element, labels, number, span } from "./view.js";

const MAX_ROWS = 500;

/** One key can replace another and leave the counts as they were. */
const MAX_AGE_MS = 10_000;

const since = (record) => Date.parse(record.leaseEndTime);

/** @param {object[]} namespaces @param {AbortSignal} signal */
async function list(namespaces, signal) {
  const records = [];
  for (const { namespace } of namespaces) {
    let pageToken = "";
    while (pageToken !== undefined && records.length < MAX_ROWS) {
      const pageSize = MAX_ROWS - records.length;
      const request = { namespace, state: "KEY_STATE_IN_DOUBT", pageSize, pageToken };
      const page = await call("AdminService/ListKeys", request, signal);
      records.push(...(page.records ?? []));
      pageToken = page.nextPageToken;
    }
  }
  return records.sort((a, b) => since(a) - since(b));
}

/** @param {object} record */
function row(record) {
  const { namespace, tenant = "", operation, key } = record.id;
  const cell = (...children) => element("td", {}, ...children);
  const reason = record.reason ?? element("span", { className: "muted" }, "none given");
  return element(
    "tr",
    {},
    ...["", namespace, tenant, operation, element("code", {}, key)].map((content) => cell(content)),
    cell(...labels(record.labels)),
    cell(reason),
    cell(resolveButton(record)),
  );
}

export class Doubts {
  #records;
  #counts = "";
  #listedAt = 0;

  /** @param {object[]} namespaces From GetStats. @param {AbortSignal} signal */
  async update(namespaces, signal) {
    const doubted = namespaces.filter((stats) => stats.inDoubtCount);
    const counts = doubted.map((stats) => `${stats.namespace} ${stats.inDoubtCount}`).join();
    const table = byId("doubts");
    if (
      !this.#records ||
      counts !== this.#counts ||
      performance.now() - this.#listedAt > MAX_AGE_MS
    ) {
      const records = await list(doubted, signal);
      const versions = (records) => records?.map((record) => record.version).join();
      // Rows that stay keep their focus, and any text that is selected in them.
      if (versions(records) !== versions(this.#records))
        table.tBodies[0].replaceChildren(...records.map(row));
      [this.#records, this.#counts, this.#listedAt] = [records, counts, performance.now()];
    }
    this.#records.forEach((record, index) => {
      table.tBodies[0].rows[index].cells[0].textContent = span((Date.now() - since(record)) / 1000);
    });
    const shown = this.#records.length;
    const total = doubted.reduce((sum, stats) => sum + Number(stats.inDoubtCount), 0);
    let note = shown ? "Their effect may have happened. They stay blocked until settled." : "None.";
    if (shown === MAX_ROWS && total > shown) {
      note = `${shown} of ${number(total)}. Settle many at once with onceward resolve --all.`;
    }
    byId("doubts-note").textContent = note;
    table.hidden = !shown;
  }
}
