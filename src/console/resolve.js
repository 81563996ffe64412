// The dialog that settles a key. Its verdict holds only for the version that it shows.

import { call, explain, toBase64 } from "./api.js";
import { byId, describe, element, stateName } from "./view.js";

const dialog = byId("resolve");
const form = dialog.querySelector("form");

let shown;

/** @param {object} record A `KeyRecord` that is in doubt. */
export function resolveButton(record) {
  const onclick = () => {
    shown = record;
    form.reset();
    byId("response").disabled = true;
    byId("resolve-key").replaceChildren(describe(record));
    byId("resolve-problem").textContent = "";
    byId("settled").textContent = "";
    dialog.showModal();
  };
  return element("button", { type: "button", onclick }, "Resolve…");
}

/** @param {Record<string, string>} fields */
function response({ state, status, contentType, body }) {
  if (state === "KEY_STATE_RELEASED") return undefined;
  if (!status && !contentType && !body) return { bodyOmitted: true };
  const headers = contentType ? [{ name: "content-type", value: contentType }] : [];
  return { statusCode: Number(status), headers, body: toBase64(body) };
}

form.addEventListener("change", () => {
  byId("response").disabled = ["", "KEY_STATE_RELEASED"].includes(form.elements.state.value);
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const record = shown;
  const { id, version } = record;
  const fields = Object.fromEntries(new FormData(form));
  const { state, reason } = fields;
  byId("confirm").disabled = true;
  try {
    await call("AdminService/Resolve", { id, version, state, reason, response: response(fields) });
    byId("settled").textContent = `Resolved ${id.key} as ${stateName(state)}.`;
    if (shown === record) dialog.close();
  } catch (error) {
    const isShown = dialog.open && shown === record;
    const problem = isShown ? byId("resolve-problem") : byId("settled");
    problem.textContent = `${id.key}: ${explain(error)}`;
  } finally {
    byId("confirm").disabled = false;
  }
});

byId("cancel").addEventListener("click", () => dialog.close());
