// Requests to the daemon. Paths are relative, so that the page works under a proxy's prefix.

const PATIENCE_MS = 8000;

export const storedToken = () => sessionStorage.getItem("token");
export const storeToken = (token) => sessionStorage.setItem("token", token);

export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return ask(`${path}?${new URLSearchParams(given)}`, {});
}

export const post = (path, body) => ask(path, {method: "POST", body: JSON.stringify(body)});

// The answer's JSON. An error has `fromDaemon` set unless it came of a proxy or the network.
async function ask(path, options) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(path, {headers: authorization(), signal, ...options});
  const content = await response.json().catch(() => null);
  if (response.ok && content) return content;
  const error = new Error(content?.detail ?? `HTTP ${response.status}`);
  throw Object.assign(error, {status: response.status, fromDaemon: Boolean(content)});
}

// A header holds bytes, not characters, so the token goes as UTF-8.
function authorization() {
  if (!storedToken()) return {};
  const bytes = new TextEncoder().encode(storedToken());
  return {Authorization: `Bearer ${String.fromCharCode(...bytes)}`};
}
