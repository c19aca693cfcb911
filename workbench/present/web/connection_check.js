/**
 * @file Says why the page cannot connect, if it cannot. server/connection_check.py appends this to Streamlit's page.
 *
 * It imports nothing, because a proxy that is set up wrongly lets no script load.
 */

const CHECK_ROUTE = "lanework/connection";
const PATIENCE_MS = 3000;
const NO_WEBSOCKETS =
  "The proxy in front of Lanework does not pass WebSockets on. For nginx, add to its location block:\n\n" +
  'proxy_http_version 1.1;\nproxy_set_header Upgrade $http_upgrade;\nproxy_set_header Connection "upgrade";';

function isConnected() {
  return document.querySelector("[data-test-connection-state=CONNECTED]") !== null;
}

/**
 * A POST, because only then does the browser send its Origin.
 * @param {string} url
 */
function post(url) {
  return fetch(url, { method: "POST", redirect: "manual" }).catch(() => null);
}

/** @returns {Promise<boolean>} */
function webSocketsWork() {
  const socket = new WebSocket(new URL(CHECK_ROUTE, location.href).href.replace(/^http/, "ws"));
  return new Promise((resolve) => {
    socket.onmessage = () => resolve(true);
    socket.onclose = () => resolve(false);
  });
}

/** @returns {Promise<string | null>} What is wrong, or null if nothing is known to be. */
async function findProblem() {
  const response = await post(CHECK_ROUTE);
  if (!response) return null; // The server has stopped, which Streamlit reports itself.
  if (response.status === 204) return (await webSocketsWork()) ? null : NO_WEBSOCKETS;
  if ([400, 401, 403].includes(response.status) && response.headers.get("content-type")?.startsWith("text/plain")) {
    return response.text();
  }
  if (location.pathname.endsWith("/")) return null;
  // The address may be the proxy's prefix without its last slash, against which relative URLs go wrong.
  const withSlash = await post(`${location.origin}${location.pathname}/${CHECK_ROUTE}`);
  if (withSlash?.status === 204) location.pathname += "/";
  return null;
}

async function explainIfNotConnected() {
  const problem = isConnected() ? null : await findProblem();
  if (!problem || isConnected()) return;
  const notice = document.createElement("div");
  notice.role = "alert";
  notice.style.cssText =
    "position: fixed; inset: 0; z-index: 9999999; padding: 10vh max(1rem, 50vw - 22rem); white-space: pre-wrap; " +
    "font: 17px/1.5 system-ui, sans-serif; color: CanvasText; background: Canvas";
  notice.textContent = `Lanework cannot connect.\n\n${problem}`;
  document.body.append(notice);
}

setTimeout(explainIfNotConnected, PATIENCE_MS);
