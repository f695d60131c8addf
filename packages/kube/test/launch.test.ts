import { expect, test, vi } from "vitest";
import type { Context, Hooks } from "../src/context.ts";
import type { Sandbox } from "../src/kinds.ts";
import { podOf } from "../src/pod/spec.ts";
import { launch } from "../src/sandboxes/launch.ts";
import { VarveError } from "../src/varve/client.ts";
import type { MachinePlan, Machines } from "../src/varve/machines.ts";

interface Case {
  readonly snapshot?: string;
  readonly user?: string;
  /** Of the create. */
  readonly failure?: VarveError;
}

/** Launches a Sandbox that has a volume and must not run as root, and shows what that asked for. */
function launched({ snapshot, user = "1000", failure }: Case) {
  const container = { name: "main", image: "a:1", volumeMounts: [{ name: "data", mountPath: "/data" }] };
  const sandbox: Sandbox = {
    metadata: { name: "s", namespace: "n", uid: "u", resourceVersion: "1", creationTimestamp: "" },
    spec: {
      podTemplate: { spec: { containers: [container], securityContext: { runAsNonRoot: true } } },
      volumeClaimTemplates: [{ metadata: { name: "data" }, spec: { resources: { requests: { storage: "1Gi" } } } }],
    },
  };
  const origin = async () => ({ template: snapshot ?? "image", user, config: { entrypoint: [], cmd: [] } });
  const [call, setStatus] = [vi.fn(async () => {}), vi.fn()];
  const create = vi.fn(async (_sandbox: Sandbox, _plan: MachinePlan) => (failure ? Promise.reject(failure) : "id"));
  const context = {
    manager: { setStatus },
    varve: { call, list: async () => [] },
    images: { obtain: origin, describe: origin, forget() {} },
  } as unknown as Context;
  const hooks: Hooks = { startFrom: async () => snapshot, coldStart: () => undefined, prepare: async () => {} };
  const id = launch(context, hooks, { create } as unknown as Machines, sandbox, podOf(sandbox.spec));
  return { id, call, create, setStatus };
}

test("a new machine gets volumes, and a restored one keeps its snapshot's copy of them", async () => {
  const [fresh, restored] = [launched({}), launched({ snapshot: "saved" })];
  expect(await Promise.all([fresh.id, restored.id])).toEqual(["id", "id"]);
  expect(fresh.create.mock.calls[0][1].mounts).toEqual([{ name: "data-u", path: "/data", readOnly: false }]);
  expect(restored.create.mock.calls[0][1]).toMatchObject({ origin: { template: "saved" }, mounts: [] });
  expect(restored.call).not.toHaveBeenCalled();
});

test.for(["", "0", "root", "00:1000"])("runAsNonRoot refuses a snapshot whose user is %j", async (user) => {
  const { id, create } = launched({ snapshot: "saved", user });
  await expect(id).rejects.toMatchObject({ reason: "CreateContainerConfigError" });
  expect(create).not.toHaveBeenCalled();
});

test.for([
  [0, undefined, false],
  [429, undefined, false],
  [503, undefined, false],
  [409, "idempotency_in_progress", false],
  [404, undefined, true],
  [500, undefined, true],
] as const)("a create that fails with %d (%s) ends its attempt: %s", async ([status, code, ends]) => {
  const { id, setStatus } = launched({ failure: new VarveError(status, "It failed.", code) });
  await expect(id).rejects.toThrow("It failed.");
  expect(setStatus.mock.calls.map(([, , fields]) => fields)).toEqual(ends ? [{ attempt: 1 }] : []);
});
