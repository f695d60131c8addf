import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { defaultCacheDirectory } from "../../src/host/cache.ts";
import { openVmm } from "../../src/vmm/open.ts";
import { vmmContract } from "./contract.ts";
import { Rig } from "./rig.ts";

const cacheDirectory = defaultCacheDirectory();
const qemu = await openVmm({ choice: "qemu", cacheDirectory });
const firecracker = process.env.VARVE_FIRECRACKER ? await openVmm({ cacheDirectory }) : undefined;
const rig = await Rig.start();
after(() => rig[Symbol.asyncDispose]());

describe("QEMU on KVM, with its disk and its memory on ublk", () => {
  assert.equal(qemu.identity.accelerator, "kvm");
  vmmContract({ test, after }, rig, { vmm: qemu, disk: "ublk", memory: "ublk" });
});

describe("Firecracker, with its disk on ublk", { skip: !firecracker && "VARVE_FIRECRACKER is not set" }, () => {
  assert.equal(firecracker?.identity.name, "firecracker");
  vmmContract({ test, after }, rig, { vmm: firecracker, disk: "ublk", memory: "fuse" });
});
