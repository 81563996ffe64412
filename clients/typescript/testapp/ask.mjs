import { request } from "node:http";
import { json } from "node:stream/consumers";

/** Asks the suite what to do. */
export function ask(path, body, headers = {}) {
  return new Promise((resolve, reject) => {
    request(process.env.SUITE_URL + path, { method: "POST", headers, agent: false })
      .on("response", (response) => resolve(json(response)))
      .on("error", reject)
      .end(body);
  });
}
