import { randomUUID } from "node:crypto";
import { setMaxListeners } from "node:events";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import type { Mandate } from "../http.ts";
import { isKubeStatus, type KubeClient } from "./kube-client.ts";
import { type Address, type Kind, type KubeObject, pathOf } from "./objects.ts";

interface Lease extends KubeObject {
  readonly spec?: {
    readonly holderIdentity?: string;
    readonly leaseDurationSeconds?: number;
    readonly acquireTime?: string;
    readonly renewTime?: string;
    readonly leaseTransitions?: number;
  };
}

const LEASE: Kind<Lease> = { apiVersion: "coordination.k8s.io/v1", kind: "Lease", plural: "leases" };
/** Of the lease's duration. A leader gives up well before another may take over. */
const SHARES = { retry: 2 / 15, term: 2 / 3 };
const RELEASE_MS = 2000;

const microTime = (): string => new Date().toISOString().replace("Z", "000Z");

/** One term as the holder of a Lease. It compares no clocks: a lease has run out when it has been seen not to change. */
export class Leadership implements Mandate, AsyncDisposable {
  readonly #identity = `${hostname()}_${randomUUID()}`;
  readonly #ended = new AbortController();
  readonly #kube: KubeClient;
  readonly #address: Address;
  readonly #durationMs: number;
  readonly #log: Logger;
  #seen = { version: "", at: 0 };
  #heldUntil = 0;
  #expiry: NodeJS.Timeout | undefined;
  #renewing: Promise<void> | undefined;

  constructor(kube: KubeClient, address: Address, durationMs: number, log: Logger) {
    this.#kube = kube;
    this.#address = address;
    this.#durationMs = durationMs;
    this.#log = log;
    setMaxListeners(0, this.signal);
  }

  get signal(): AbortSignal {
    return this.#ended.signal;
  }

  get isHeld(): boolean {
    return !this.signal.aborted && performance.now() < this.#heldUntil;
  }

  check(): void {
    if (!this.isHeld) this.#lose("could not renew its Lease in time");
    this.signal.throwIfAborted();
  }

  /** Waits for the Lease, and keeps it until `signal` aborts. */
  async acquire(): Promise<void> {
    while (!(await this.#attempt())) await this.#rest();
    this.#renewing = (async () => {
      for (;;) await this.#rest().then(() => this.#attempt());
    })().catch(() => {});
  }

  resign(): void {
    this.#ended.abort();
  }

  /** Frees the Lease, so that the next leader need not wait for it. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.resign();
    clearTimeout(this.#expiry);
    const release = async (): Promise<void> => {
      await this.#renewing;
      const lease = await this.#kube.get(LEASE, this.#address);
      if (lease?.spec?.holderIdentity === this.#identity) await this.#write(lease, { holderIdentity: "" });
    };
    if (this.#renewing) await Promise.race([release().catch(() => {}), sleep(RELEASE_MS, undefined, { ref: false })]);
  }

  #rest(): Promise<void> {
    return sleep(this.#durationMs * SHARES.retry, undefined, { signal: this.signal });
  }

  #lose(how: string): void {
    const message = `The controller ${how}, and stops so that only one acts. Start it again.`;
    this.#ended.abort(Object.assign(new Error(message), { code: "LEASE_LOST" }));
  }

  async #attempt(): Promise<boolean> {
    const startedAt = performance.now();
    try {
      const lease = await this.#kube.get(LEASE, this.#address);
      const isOurs = lease?.spec?.holderIdentity === this.#identity;
      if (this.#renewing && !isOurs) this.#lose("has lost its Lease");
      if (this.signal.aborted || (lease && !isOurs && !this.#isFree(lease))) return false;
      const taking = { acquireTime: microTime(), leaseTransitions: (lease?.spec?.leaseTransitions ?? -1) + 1 };
      await this.#write(lease, {
        holderIdentity: this.#identity,
        leaseDurationSeconds: Math.ceil(this.#durationMs / 1000),
        renewTime: microTime(),
        ...(!isOurs && taking),
      });
    } catch (error) {
      if (!isKubeStatus(error, 409)) this.#log.warn(`Cannot hold the Lease: ${(error as Error).message}`);
      return false;
    }
    this.#heldUntil = startedAt + this.#durationMs * SHARES.term;
    if (!this.isHeld) return false;
    clearTimeout(this.#expiry);
    this.#expiry = setTimeout(
      () => this.#lose("could not renew its Lease in time"),
      this.#heldUntil - performance.now(),
    );
    return true;
  }

  #isFree({ metadata: { resourceVersion: version }, spec }: Lease): boolean {
    if (version !== this.#seen.version) this.#seen = { version, at: performance.now() };
    return !spec?.holderIdentity || performance.now() - this.#seen.at > 1000 * (spec.leaseDurationSeconds ?? 0);
  }

  async #write(lease: Lease | undefined, changes: Lease["spec"]): Promise<void> {
    const { apiVersion, kind } = LEASE;
    const body = { apiVersion, kind, metadata: lease?.metadata ?? this.#address, spec: { ...lease?.spec, ...changes } };
    const address = lease ? this.#address : { namespace: this.#address.namespace };
    await this.#kube.request(lease ? "PUT" : "POST", pathOf(LEASE, address), body);
  }
}
