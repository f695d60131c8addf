import { mkdirSync, mkdtempDisposableSync, mkdtempSync, readdirSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { afterAll, expect, test, vi } from "vitest";
import { run, VARVE } from "../../../test/support/run.ts";
import { checkDisk, checkGuestFiles, checkPrograms, checkRclone } from "../src/doctor/files.ts";
import type { Finding } from "../src/doctor/finding.ts";
import { Host } from "../src/doctor/host.ts";
import { checkCgroups, checkFuse, checkKernel, checkKvm, checkNftables, checkUblk } from "../src/doctor/kernel.ts";

type Files = Record<string, string | undefined>;

const scratch = mkdtempDisposableSync(join(tmpdir(), "varve-doctor-"));
afterAll(() => scratch.remove());
vi.stubEnv("VARVE_EMULATE", undefined);

const MODULES = ["ublk_drv", "nf_tables", "nf_conntrack_netlink", "nf_nat", "veth", "sch_tbf"];
const DEP = "lib/modules/6.12.0/modules.dep";
const modulesBut = (missing: string): string =>
  MODULES.flatMap((name) => (name === missing ? [] : `kernel/${name}.ko.xz:\n`)).join("");

/** Plain files, devices included. */
const FIT: Files = {
  "proc/sys/kernel/osrelease": "6.12.0\n",
  "proc/cpuinfo": "flags\t: fpu vmx\n",
  "proc/self/cgroup": "0::/user.slice\n",
  "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
  "sys/fs/cgroup/cgroup.controllers": "cpu memory pids\n",
  "sys/fs/cgroup/user.slice/cgroup.controllers": "memory\n",
  "usr/lib/x86_64-linux-gnu/libnftables.so.1": "",
  [DEP]: modulesBut(""),
  "dev/kvm": "",
  "dev/fuse": "",
  "dev/net/tun": "",
};

function hostWith(changes: Files): Host {
  const root = mkdtempSync(join(scratch.path, "host-"));
  for (const [path, text] of Object.entries({ ...FIT, ...changes })) {
    if (text === undefined) continue;
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), text);
  }
  return new Host(root);
}

const CHECKS: Record<string, (host: Host) => Finding> = {
  kernel: checkKernel,
  kvm: (host) => checkKvm(host, false),
  firecracker: (host) => checkKvm(host, true),
  ublk: checkUblk,
  fuse: checkFuse,
  cgroups: checkCgroups,
  nftables: (host) => checkNftables(host, true),
};

test.each(Object.keys(CHECKS))("a fit host passes %s", (name) => {
  expect(CHECKS[name](hostWith({})).status).toBe("ok");
});

test.each<[string, Files, string, string]>([
  ["kernel", { "proc/sys/kernel/osrelease": "5.4.0-150-generic" }, "fail", "5.9 or later"],
  ["kvm", { "proc/cpuinfo": "flags\t: fpu\n" }, "warn", "firmware"],
  ["kvm", { "dev/kvm": undefined }, "warn", "modprobe kvm_intel"],
  ["firecracker", { "proc/cpuinfo": "flags\t: svm\n", "dev/kvm": undefined }, "fail", "modprobe kvm_amd"],
  ["ublk", { "proc/sys/kernel/osrelease": "6.1.0-30-amd64" }, "warn", "6.8 or later"],
  ["ublk", { "proc/sys/kernel/io_uring_disabled": "2\n" }, "warn", "sysctl"],
  ["ublk", { [DEP]: modulesBut("ublk_drv") }, "warn", "CONFIG_BLK_DEV_UBLK"],
  ["fuse", { "dev/fuse": undefined }, "fail", "modprobe fuse"],
  ["cgroups", { "proc/self/mountinfo": "" }, "fail", "Mount /sys/fs/cgroup"],
  ["cgroups", { "sys/fs/cgroup/cgroup.controllers": "cpu pids\n" }, "fail", "cgroup_disable"],
  ["nftables", { "usr/lib/x86_64-linux-gnu/libnftables.so.1": undefined }, "fail", "apt-get install nftables"],
  ["nftables", { "dev/net/tun": undefined }, "fail", "modprobe tun"],
  ["nftables", { [DEP]: modulesBut("veth") }, "fail", "distribution's kernel"],
  ["nftables", { [DEP]: undefined }, "warn", "/lib/modules"],
])("%s with %j gives %s", (name, changes, status, mend) => {
  expect(CHECKS[name](hostWith(changes))).toMatchObject({ status, mend: expect.stringContaining(mend) });
});

test("a missing program fails only if a start needs it", () => {
  const has = (name: string): boolean => name !== "depmod";
  const mend = "Run 'apt-get install kmod'.";
  expect(checkPrograms({ qemu: true, images: true }, has)).toMatchObject({ status: "fail", mend });
  expect(checkPrograms({ qemu: true, images: false }, has)).toMatchObject({ status: "warn", mend });
  expect(checkPrograms({ qemu: true, images: false }, (name) => !name.startsWith("qemu")).status).toBe("fail");
});

test("disk space is judged against the cache's size", () => {
  const withFree = (gib: number, type = 0xef53): Host =>
    Object.assign(hostWith({}), { fileSystemOf: () => ({ type, freeBytes: gib * 2 ** 30 }) });
  expect([1, 29, 30].map((gib) => checkDisk(withFree(gib), "/data").status)).toEqual(["fail", "warn", "ok"]);
  expect(checkDisk(withFree(11), "/data", 2 ** 30).status).toBe("ok");
  expect(checkDisk(withFree(99, 0x01021994), "/data").detail).toContain("tmpfs");
  expect([1, 2].map((gib) => checkGuestFiles(withFree(gib), "/cache", false).status)).toEqual(["fail", "warn"]);
});

test("a file cannot be the data directory, or lie above it", () => {
  for (const path of [import.meta.filename, join(import.meta.filename, "data")]) {
    expect(checkDisk(new Host(), path)).toMatchObject({ status: "fail", mend: "Set data-dir to a directory." });
  }
});

test.each([
  ["rclone v1.73.3-DEV", "ok"],
  ["rclone v2.0.0", "ok"],
  ["rclone v1.60.1-DEV", "fail"],
  ["something else", "fail"],
])("an rclone that says %s gives %s", (says, status) => {
  const path = join(mkdtempSync(join(scratch.path, "bin-")), "rclone");
  writeFileSync(path, `#!/bin/sh\necho ${says}\n`, { mode: 0o755 });
  expect(checkRclone(() => path).status).toBe(status);
});

test("the command checks this host by the server's settings, and makes nothing", async () => {
  const directory = mkdtempSync(join(scratch.path, "run-"));
  writeFileSync(
    join(directory, "varve.toml"),
    '[serve]\ndata-dir = "data"\nemulate = true\nvmm = "firecracker"\nnetwork-range = "8.8.0.0/16"',
  );
  const args = ["doctor", "--json", "--config", join(directory, "varve.toml"), "--cache-dir", join(directory, "cache")];
  const { status, stdout } = await run(VARVE, args);
  expect(status).toBe(1);
  expect(JSON.parse(stdout)).toMatchObject({
    fit: false,
    checks: {
      kvm: { status: "fail", detail: expect.stringContaining("VARVE_EMULATE is 1") },
      settings: { status: "fail", detail: expect.stringContaining("private range") },
      addons: { status: "ok" },
      images: { mend: expect.stringContaining("varve setup") },
      disk: { detail: expect.stringContaining(join(directory, "data")) },
    },
  });
  expect(readdirSync(directory)).toEqual(["varve.toml"]);
});
