// For the routes that the SDK lacks.
export interface Caller {
  readonly apiUrl: string;
  readonly apiKey: string;
}

type Json = ReturnType<typeof JSON.parse>;

function refusal({ code, message, error_code }: Json): Error {
  return Object.assign(new Error(`${code}: ${message}`), { code: error_code, statusCode: code });
}

/** Gives the answer, or a long job's result. `route` is such as `GET /health`. */
export async function ask({ apiUrl, apiKey }: Caller, route: string, body?: unknown): Promise<Json> {
  const [method, path] = route.split(" ");
  const headers = { "x-api-key": apiKey, ...(body !== undefined && { "content-type": "application/json" }) };
  const response = await fetch(apiUrl + path, { method, headers, body: JSON.stringify(body) });
  const text = (await response.text()).trim();
  const last = text ? JSON.parse(text.slice(text.lastIndexOf("\n") + 1)) : undefined;
  if (!response.ok) throw refusal(last);
  if (last?.error) throw refusal(last.error);
  return last?.result ?? last;
}

/** For `catch`, where a 404 is an answer. */
export function unlessMissing(error: unknown): undefined {
  if (error instanceof Error && "statusCode" in error && error.statusCode === 404) return undefined;
  throw error;
}
