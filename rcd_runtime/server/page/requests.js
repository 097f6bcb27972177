// Requests to the server. This file owns the token.

let token = "";

/** The token is missing or wrong, so the same request can succeed with another. */
class TokenError extends Error {}

/** The server was away or busy, so the same request can succeed later. */
class PassingError extends Error {}

function useToken(text) {
  token = text.trim();
}

/** A proxy may have put this page under any path, with or without a final slash. */
const addressOf = (route) => location.origin + location.pathname.replace(/\/?$/, "/") + route;

async function ask(route, options = {}) {
  const odd = token.match(/[^!-~]/u);
  if (odd) throw new TokenError(`A token has only ASCII letters, digits and punctuation, and this one holds "${odd[0]}".`);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(addressOf(route), { ...options, headers, cache: "no-store" }).catch(() => {
    throw new PassingError("The server did not answer.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) throw new TokenError(headers.Authorization ? "That token is wrong." : "This server needs its token.");
  const { detail = `The server answered with status ${reply.status}.` } = await reply.json().catch(() => ({}));
  throw reply.status >= 500 || reply.status === 408 ? new PassingError(detail) : new Error(detail);
}
