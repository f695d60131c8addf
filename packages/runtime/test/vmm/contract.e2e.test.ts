import { afterAll, describe, test } from "vitest";
import { defaultCacheDirectory } from "../../src/host/cache.ts";
import { openVmm } from "../../src/vmm/open.ts";
import { vmmContract } from "./contract.ts";
import { Rig } from "./rig.ts";

const vmm = await openVmm({ choice: "qemu", cacheDirectory: defaultCacheDirectory() });
const rig = await Rig.start();
afterAll(() => rig[Symbol.asyncDispose]());

describe("QEMU on FUSE", () => vmmContract({ test, after: afterAll }, rig, { vmm, disk: "fuse", memory: "fuse" }));
