// What gateways and nodes ask of a node: `POST /varve/node/NAME`, with JSON and the cluster's token.
import { RuntimeError, type RuntimeErrorCode, type SandboxInfo } from "@varve/runtime";
import { codeOf, messageOf } from "@varve/runtime/internal";
import { Agent, request } from "undici";
import { z } from "zod";
import { type ClusterAccess, TOKEN_HEADER } from "./access.ts";
import { bindingSchema, loadSchema, needsSchema, nodeSchema } from "./records.ts";

export const CALLS_PATH = "/varve/node/";
const CONNECT_MS = 3000;
const ANSWER_MS = 10_000;

const nothing = z.object({});

/** What only gateways ask. */
const GATEWAY_CALLS = {
  /** The team that a key acts for, if it is right. */
  caller: {
    request: z.object({ key: z.string(), team: z.string().optional() }),
    answer: z.object({ team: z.string().optional() }),
  },
  /** What the node knows of a key's ID or a team's quota. It waits a moment for that to be `awaited`. */
  grant: {
    request: z.object({ key: z.string(), team: z.string(), awaited: z.string() }).partial(),
    answer: z.object({ state: z.string() }),
  },
  /** What a start of a template needs, if the node knows it, and whether other nodes can know it too. */
  origin: {
    request: z.object({ template: z.string(), team: z.string() }),
    answer: z.object({ needs: needsSchema.optional(), published: z.boolean() }),
  },
  /** Puts its snapshots, or one, in the repository with their names, and carries out its deletions. */
  publish: { request: z.object({ snapshot: z.string().optional() }), answer: nothing },
  /** Reads the repository's snapshots and names again. */
  refresh: { request: nothing, answer: nothing },
  /** The sandbox that signed a `/files` URL, if it is here. */
  signer: {
    request: z.object({ method: z.string(), url: z.string() }),
    answer: z.object({ sandbox: z.string().optional() }),
  },
  /** The node that writes a volume. */
  volume: {
    request: z.union([z.object({ id: z.string() }), z.object({ team: z.string(), name: z.string() })]),
    answer: z.object({ node: z.string().optional() }),
  },
} as const;

export const CALLS = {
  ...GATEWAY_CALLS,
  status: {
    request: nothing,
    /** `problem` is why a drain is not getting on. */
    answer: z.object({ node: nodeSchema, load: loadSchema, layers: z.string(), problem: z.string().optional() }),
  },
  needs: {
    request: z.object({ sandbox: z.string() }),
    answer: needsSchema,
  },
  lookUp: { request: z.object({ sandbox: z.string() }), answer: z.object({ binding: bindingSchema.optional() }) },
  drain: { request: z.object({ draining: z.boolean() }), answer: nothing },
  /** Takes a published pause, and resumes it if it was only shelved. */
  take: { request: z.object({ sandbox: z.string() }), answer: nothing },
  /** Starts children of another node's fork. Gives those that started. */
  fork: {
    request: z.object({ seed: z.string(), count: z.int(), timeoutMs: z.number() }),
    answer: z.array(z.custom<SandboxInfo>()),
  },
} as const;

export type CallName = keyof typeof CALLS;
export type GatewayCallName = keyof typeof GATEWAY_CALLS;
export type CallRequest<Name extends CallName> = z.infer<(typeof CALLS)[Name]["request"]>;
export type CallAnswer<Name extends CallName> = z.infer<(typeof CALLS)[Name]["answer"]>;

const failureSchema = z.object({ message: z.string(), error_code: z.string().optional() });

export class NodeClient implements AsyncDisposable {
  readonly #agent: Agent;
  readonly #token: string;

  constructor({ token, ca }: ClusterAccess) {
    this.#token = token;
    this.#agent = new Agent({ connect: { ca, timeout: CONNECT_MS }, headersTimeout: 0, bodyTimeout: 0 });
  }

  /** Fails with the node's own code, or with `UNAVAILABLE` if it gave no answer. */
  async call<Name extends CallName>(
    url: string,
    name: Name,
    body: CallRequest<Name>,
    timeoutMs = ANSWER_MS,
  ): Promise<CallAnswer<Name>> {
    const exchange = async (): Promise<{ status: number; json: unknown }> => {
      const answer = await request(new URL(CALLS_PATH + name, url), {
        method: "POST",
        headers: { [TOKEN_HEADER]: this.#token, "content-type": "application/json" },
        body: JSON.stringify(body),
        dispatcher: this.#agent,
        signal: AbortSignal.timeout(timeoutMs),
      });
      return { status: answer.statusCode, json: await answer.body.json() };
    };
    const { status, json } = await exchange().catch((cause) => {
      const message = `The node at ${url} does not answer: ${codeOf(cause) ?? messageOf(cause)}. Try again shortly.`;
      throw new RuntimeError("UNAVAILABLE", message, { cause });
    });
    if (status === 200) return CALLS[name].answer.parse(json) as CallAnswer<Name>;
    const failure = failureSchema.safeParse(json).data;
    const code = (failure?.error_code ?? "UNAVAILABLE") as RuntimeErrorCode;
    throw new RuntimeError(code, failure?.message ?? `The node at ${url} answered ${status}.`);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#agent.destroy();
  }
}
