import { writeFileSync } from "node:fs";
import { rm } from "node:fs/promises";
import type { Socket } from "node:net";
import type { NetworkNamespace } from "@varve/native";
import { z } from "zod";
import { RuntimeError } from "../errors.ts";
import { TAP_NAME } from "../vmm/vmm.ts";
import { UPLINK_NAME } from "./filter.ts";
import type { Gate } from "./gate.ts";
import type { Bandwidth, NetworkPolicy, ResolvedNames } from "./policy.ts";
import { toText } from "./ranges.ts";
import { readRecord } from "./records.ts";
import { Routing } from "./routing.ts";
import { serveAtGateway } from "./services.ts";

const SERVICE_CONNECTIONS_MAX = 64;

const recordSchema = z.object({ version: z.literal(1), machineId: z.string(), hostAddress: z.int().optional() });

export type LinkRecord = z.infer<typeof recordSchema>;

/** A namespace with no record is a spare, or half made. */
export const readLinkRecord = ({ path }: NetworkNamespace): Promise<LinkRecord | undefined> =>
  readRecord(`${path}.json`, recordSchema);

export function writeLinkRecord({ path }: NetworkNamespace, record: Omit<LinkRecord, "version">): void {
  writeFileSync(`${path}.json`, JSON.stringify({ version: 1, ...record }));
}

/** The namespace goes last, since a start looks for leftovers by its name. */
export async function removeLink(namespace: NetworkNamespace): Promise<void> {
  const files = ["json", "resolved", "resolved.new"].map((suffix) => `${namespace.path}.${suffix}`);
  await Promise.all(files.map((file) => rm(file, { force: true })));
  await namespace.remove();
}

/** A namespace that is ready for a machine. With the network off it has no uplink. */
export interface Slot {
  readonly namespace: NetworkNamespace;
  readonly uplink?: { readonly hostAddress: number; readonly gate: Gate };
}

interface RemovalHooks {
  before(): Promise<void>;
  after(): void;
}

/** One machine's network. It is closed until `apply`, and outlives the server until it is disposed of. */
export class NetworkLink implements AsyncDisposable {
  /** Holds the machine's tap. */
  readonly namespacePath: string;
  /** Where the host reaches the guest, whatever its policy. There is none with the network off. */
  readonly address: string | undefined;
  readonly #slot: Slot;
  readonly #held = new AsyncDisposableStack();
  readonly #hooks: RemovalHooks | undefined;
  #removal: Promise<void> | undefined;

  constructor(slot: Slot, hooks?: RemovalHooks) {
    this.#slot = slot;
    this.#hooks = hooks;
    this.namespacePath = slot.namespace.path;
    this.address = slot.uplink && toText(slot.uplink.hostAddress + 1);
    this.#held.use(slot.uplink?.gate);
  }

  /** Replaces the policy, also for flows that are open. `resolved` is from the link that the guest had before. */
  async apply(policy: NetworkPolicy, resolved: ResolvedNames = []): Promise<void> {
    this.#checkHeld();
    this.#slot.uplink?.gate.apply(policy, resolved);
  }

  /** Sets the limits that are given. They stay through a restart of the server. */
  async limit({ egressBytesPerSecond, ingressBytesPerSecond }: Bandwidth): Promise<void> {
    this.#checkHeld();
    if (!this.#slot.uplink || !(egressBytesPerSecond || ingressBytesPerSecond)) return;
    await using routing = new Routing(this.#slot.namespace);
    if (egressBytesPerSecond) await routing.shape(UPLINK_NAME, egressBytesPerSecond);
    if (ingressBytesPerSecond) await routing.shape(TAP_NAME, ingressBytesPerSecond);
  }

  /** What to keep at a pause or a fork, for the next link's `apply`. */
  resolved(): ResolvedNames {
    return this.#slot.uplink?.gate.resolved() ?? [];
  }

  /** Takes this guest's connections to a TCP port of its gateway, whatever its policy, until disposal or `release`. */
  offer(port: number, accept: (socket: Socket) => void): Disposable {
    this.#checkHeld();
    return this.#held.use(serveAtGateway(this.#slot.namespace, port, SERVICE_CONNECTIONS_MAX, accept));
  }

  /** Lets go of the link, which stays as it is for the next server. */
  release(): Promise<void> {
    return this.#held.disposeAsync();
  }

  /** It may be repeated, also after a failure. */
  [Symbol.asyncDispose](): Promise<void> {
    this.#removal ??= this.release()
      .then(this.#hooks?.before)
      .then(() => removeLink(this.#slot.namespace))
      .then(this.#hooks?.after, (error: unknown) => {
        this.#removal = undefined;
        throw error;
      });
    return this.#removal;
  }

  #checkHeld(): void {
    if (this.#held.disposed) throw new RuntimeError("UNAVAILABLE", "The sandbox's network has been closed.");
  }
}
