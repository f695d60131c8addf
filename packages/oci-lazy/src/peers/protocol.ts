// What peers ask of each other: a POST of JSON, answered with bytes. docs/peers.md describes it.
import { CHUNK_SIZE } from "@varve/overlaybd/internal";
import { z } from "zod";
import { digestSchema, sealSchema } from "../location.ts";

export const PEER_PATH = "/varve/peers/v1";
/** The chunks that go to one peer, and the most that one request reads. */
export const STRIPE_CHUNKS = 16;
export const STRIPE_BYTES = STRIPE_CHUNKS * CHUNK_SIZE;
/** The chunks that one question about a peer's cache covers: 1 GiB. */
export const REGION_CHUNKS = 16_384;
const PEERS_MAX = 10_000;

/** It has no address and no login. The one who is asked finds the layer by its own records. */
const layerSchema = z.object({
  digest: digestSchema,
  size: z.int().nonnegative(),
  chunks: sealSchema,
  /** Without it, the layer is in the store that the peers share. */
  registry: z.string().max(255).optional(),
});

export const peerQuestionSchema = z.object({
  /** `has` gives a bit for each chunk. `read` gives cached chunks, and `fetch` goes to the origin for any that lack. */
  ask: z.enum(["has", "read", "fetch"]),
  part: z.enum(["layer", "table"]),
  first: z.int().nonnegative(),
  count: z.int().min(1).max(REGION_CHUNKS),
});

export const peerRequestSchema = z.union([
  z.object({ ask: z.literal("ping") }),
  peerQuestionSchema.extend({ layer: layerSchema }),
]);

export const peerSettingsSchema = z.object({
  /** This one's ID. */
  self: z.string().max(256),
  peers: z.array(z.object({ id: z.string().max(256), url: z.url({ protocol: /^https?$/ }) })).max(PEERS_MAX),
  /** Sent to every peer, to authenticate. */
  headers: z.record(z.string(), z.string()),
  /** PEM. By default the system's authorities. */
  ca: z.string().optional(),
  /** For an answer from a peer's cache: 1 s by default. A peer that has to go to the origin gets twice as long. */
  timeoutMs: z.int().positive().optional(),
});

export type PeerLayer = z.infer<typeof layerSchema>;
export type PeerQuestion = z.infer<typeof peerQuestionSchema>;
export type PeerRequest = z.infer<typeof peerRequestSchema>;
export type PeerSettings = z.infer<typeof peerSettingsSchema>;

export interface PeerStatistics {
  /** Of layers and tables, since this process started. */
  peerBytes: number;
  originBytes: number;
  servedBytes: number;
  /** Requests that a peer did not answer in time, and answers that did not match their digests. */
  failures: number;
  forgeries: number;
}
