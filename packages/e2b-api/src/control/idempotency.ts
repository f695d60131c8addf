import { hash } from "node:crypto";
import type { CreateRequest, Sandboxes, SandboxInfo } from "@varve/runtime";
import { LRUCache } from "lru-cache";
import { z } from "zod";
import type { RequestClaims } from "./cluster.ts";
import { REFUSED_HEADER, refusalHeaders } from "./cluster-headers.ts";
import { type ErrorBody, HttpError } from "./errors.ts";

const RETENTION_MS = 24 * 3_600_000;
const REMEMBERED_MAX = 100_000;
/** SDKs retry these with the same key, and nothing was made. */
const PASSING_STATUSES = new Set([429, 499, 503]);

const isPassing = ({ code, error_code = "" }: ErrorBody): boolean =>
  PASSING_STATUSES.has(code) || REFUSED_HEADER in refusalHeaders(error_code);

export const idempotencyHeaders = z.looseObject({
  "idempotency-key": z
    .string()
    .regex(/^[a-z0-9-]{1,255}$/, 'has 1 to 255 of a-z, 0-9 and "-"')
    .optional(),
});

type Request = NonNullable<CreateRequest["request"]>;

const withSortedKeys = (_key: string, value: unknown): unknown =>
  value && typeof value === "object" && !Array.isArray(value)
    ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
    : value;

/** Two requests have the same digest if they differ only in spacing and the order of keys. */
export function requestOf(key: string, route: string | undefined, body: unknown): Request {
  return { key, digest: hash("sha256", JSON.stringify([route, body], withSortedKeys), "base64url") };
}

interface Attempt<Answer> {
  readonly digest: string;
  /** None while it is under way. */
  readonly outcome?: { readonly answer: Answer } | { readonly error: ErrorBody };
}

/** Makes one sandbox for each of a team's keys. A sandbox's record has its key, so that this holds through a crash. */
export class Idempotency<Answer> {
  readonly #sandboxes: Sandboxes;
  readonly #answerFor: (sandbox: SandboxInfo) => Answer;
  readonly #claims: RequestClaims | undefined;
  readonly #attempts = new LRUCache<string, Attempt<Answer>>({ max: REMEMBERED_MAX, ttl: RETENTION_MS });

  constructor(sandboxes: Sandboxes, answerFor: (sandbox: SandboxInfo) => Answer, claims?: RequestClaims) {
    this.#claims = claims;
    this.#sandboxes = sandboxes;
    this.#answerFor = answerFor;
  }

  async once(
    team: string,
    { key, digest }: Request,
    create: () => Promise<SandboxInfo>,
    describe: (error: unknown) => ErrorBody,
  ): Promise<Answer> {
    const slot = `${team}/${key}`;
    const earlier = this.#attempts.get(slot) ?? this.#recorded(team, key);
    if (earlier) return replay(earlier, digest);
    this.#attempts.set(slot, { digest });
    await this.#claims?.claim(slot).catch((error) => {
      this.#attempts.delete(slot);
      throw error;
    });
    const outcome = await create().then(
      async (sandbox) => {
        await this.#claims?.complete(slot, sandbox.id);
        return { answer: this.#answerFor(sandbox) };
      },
      (error) => ({ error: describe(error) }),
    );
    if ("error" in outcome && isPassing(outcome.error)) {
      await this.#claims?.release(slot);
      this.#attempts.delete(slot);
    } else this.#attempts.set(slot, { digest, outcome });
    return replay({ digest, outcome }, digest);
  }

  #recorded(team: string, requestKey: string): Attempt<Answer> | undefined {
    const [sandbox] = this.#sandboxes.list({ team, requestKey, startedAfter: Date.now() - RETENTION_MS, limit: 1 });
    return sandbox?.request && { digest: sandbox.request.digest, outcome: { answer: this.#answerFor(sandbox) } };
  }
}

function replay<Answer>({ digest: original, outcome }: Attempt<Answer>, digest: string): Answer {
  if (digest !== original) {
    const message = "Idempotency-Key: it was used for a different request. Use a new key.";
    throw new HttpError(409, message, "idempotency_request_mismatch");
  }
  if (!outcome) {
    const message = "Idempotency-Key: its first request is still under way. Try again shortly.";
    throw new HttpError(409, message, "idempotency_in_progress");
  }
  if ("answer" in outcome) return outcome.answer;
  throw new HttpError(outcome.error.code, outcome.error.message, outcome.error.error_code);
}
