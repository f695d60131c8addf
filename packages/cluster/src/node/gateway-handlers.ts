// What a node does for gateways.
import { setTimeout as sleep } from "node:timers/promises";
import {
  callerOf,
  HttpError,
  Keyring,
  type KeyStore,
  meaningsOf,
  SandboxHttpError,
  SignedUrl,
  splitUrl,
} from "@varve/e2b-api/internal";
import type { Runtime } from "@varve/runtime";
import type { GatewayCallName } from "../calls.ts";
import type { Handlers } from "./front.ts";

const GRANT_WAIT_MS = 2000;
const GRANT_POLL_MS = 5;

export function gatewayHandlers(runtime: Runtime, keys: KeyStore, serverKey: string): Pick<Handlers, GatewayCallName> {
  const keyring = new Keyring(keys, serverKey);
  return {
    async caller({ key, team }) {
      try {
        return { team: (await callerOf({ "x-api-key": key, "x-team-id": team }, keyring)).team };
      } catch (error) {
        if (error instanceof HttpError) return {};
        throw error;
      }
    },
    async grant({ key = "", team = "", awaited }) {
      const stateNow = (): string => {
        const { sandboxes, cpuCount, memoryMiB } = keys.quotas.get(team) ?? {};
        return JSON.stringify([keys.keys.has(key), sandboxes, cpuCount, memoryMiB]);
      };
      const deadline = Date.now() + GRANT_WAIT_MS;
      while (awaited !== undefined && stateNow() !== awaited && Date.now() < deadline) await sleep(GRANT_POLL_MS);
      return { state: stateNow() };
    },
    async origin({ template, team }) {
      for (const meaning of meaningsOf({ team, admin: false }, template)) {
        const needs = await runtime.cluster.needsOfTemplate(meaning);
        if (needs) return { needs, published: runtime.snapshots.known(meaning)?.safety.published ?? true };
      }
      return { published: false };
    },
    publish: ({ snapshot }) => runtime.cluster.share(snapshot).then(() => ({})),
    refresh: () => runtime.cluster.refresh().then(() => ({})),
    async signer({ method, url }) {
      try {
        return { sandbox: new SignedUrl(method, splitUrl(url).query).findSigner(runtime.sandboxes).id };
      } catch (error) {
        if (error instanceof SandboxHttpError) return {};
        throw error;
      }
    },
    volume: async (volume) => ({ node: await runtime.volumes.serverOf(volume) }),
  };
}
