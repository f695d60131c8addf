import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, describe, test } from "node:test";
import { defaultCacheDirectory } from "../../src/host/cache.ts";
import { prepareCgroupParent } from "../../src/jail/cgroup-layout.ts";
import { openVmm } from "../../src/vmm/open.ts";
import { vmmContract } from "./contract.ts";
import { Rig } from "./rig.ts";

const cacheDirectory = defaultCacheDirectory();
const qemu = await openVmm({ choice: "qemu", cacheDirectory });
const firecracker = process.env.VARVE_FIRECRACKER ? await openVmm({ cacheDirectory }) : undefined;
const rig = await Rig.start();
after(() => rig[Symbol.asyncDispose]());

test("under cgroup v2 the server makes room for VMs in its own cgroup", {
  skip: !process.env.VARVE_LAB && "it needs the lab's cgroups",
}, () => {
  assert.equal(readFileSync("/proc/self/cgroup", "utf8"), "0::/lab/varve-server\n");
  assert.equal(prepareCgroupParent().directories.memory, "/sys/fs/cgroup/lab");
});

describe("QEMU on KVM, with its disk and its memory on ublk", () => {
  assert.equal(qemu.identity.accelerator, "kvm");
  vmmContract({ test, after }, rig, { vmm: qemu, disk: "ublk", memory: "ublk" });
});

describe("Firecracker, with its disk on ublk", { skip: !firecracker && "VARVE_FIRECRACKER is not set" }, () => {
  assert.equal(firecracker?.identity.name, "firecracker");
  vmmContract({ test, after }, rig, { vmm: firecracker, disk: "ublk", memory: "fuse" });
});
