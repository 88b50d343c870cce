// Asking the server. Addresses are relative, and so stay beneath the token.
export const slide = Number(new URLSearchParams(location.search).get("slide") ?? 0);

const NEEDS_CONSENT = 409;

export async function ask(action, request = {}) {
  const response = await fetch(`${slide}/${action}`, { method: "POST", body: JSON.stringify(request) }).catch(() => {
    throw new Error("The viewer has stopped. What you drew is kept.\nStart mvs-view again, and open its new address.");
  });
  const isJson = response.headers.get("Content-Type") === "application/json";
  const answer = await (isJson ? response.json() : response.blob());
  if (response.ok) return answer;
  if (response.status !== NEEDS_CONSENT) throw new Error(isJson ? answer : "The viewer refused the request.");
  return confirm(`${answer}\nReplace it?`) ? ask(action, { ...request, replace: true }) : null;
}

// A function that runs `work` one call at a time. Of the calls that come meanwhile, only the last is run.
export function latestOnly(work) {
  let running = null;
  let waiting = null;
  const runAll = async () => {
    try {
      while (waiting) {
        const next = waiting;
        waiting = null;
        await work(...next);
      }
    } finally {
      running = null;
    }
  };
  return (...parameters) => {
    waiting = parameters;
    return (running ??= runAll());
  };
}
