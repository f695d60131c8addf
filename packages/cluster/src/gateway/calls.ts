// What only gateways ask of a node.
import { z } from "zod";
import { needsSchema } from "../records.ts";

const nothing = z.object({});

export const GATEWAY_CALLS = {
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
