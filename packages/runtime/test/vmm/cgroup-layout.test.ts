import { expect, test } from "vitest";
import { locateCgroup } from "../../src/jail/cgroup-layout.ts";

const mount = (root: string, point: string, type: string, options: string): string =>
  `36 27 0:32 ${root} ${point} rw,relatime shared:9 - ${type} ${type} ${options}\n`;

test("version 1 is found beside an unused version 2, with joint controllers and a container's roots", () => {
  const mounts = [
    mount("/", "/sys/fs/cgroup/unified", "cgroup2", "rw"),
    mount("/", "/sys/fs/cgroup/cpuset", "cgroup", "rw,cpuset"),
    mount("/", "/sys/fs/cgroup/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
    mount("/docker/a", "/sys/fs/cgroup/memory", "cgroup", "rw,memory"),
    mount("/docker/b", "/elsewhere", "cgroup", "rw,memory"),
    mount("/", "/my\\040pids", "cgroup", "rw,pids"),
  ];
  const membership = "5:cpuset:/x\n4:pids:/\n3:memory:/docker/a/in\n2:cpu,cpuacct:/a:b\n0::/other\n";
  expect(locateCgroup(membership, mounts.join(""))).toEqual({
    version: 1,
    directories: { memory: "/sys/fs/cgroup/memory/in", cpu: "/sys/fs/cgroup/cpu,cpuacct/a:b", pids: "/my pids" },
  });
});

test("version 2 has one directory", () => {
  const path = "/sys/fs/cgroup/system.slice/varve.service";
  expect(locateCgroup("0::/system.slice/varve.service\n", mount("/", "/sys/fs/cgroup", "cgroup2", "rw"))).toEqual({
    version: 2,
    directories: { memory: path, cpu: path, pids: path },
  });
});

test("a host that lacks a controller is told so", () => {
  const mounts = mount("/", "/a", "cgroup", "rw,memory") + mount("/", "/b", "cgroup2", "rw");
  expect(() => locateCgroup("1:memory:/\n0::/\n", mounts)).toThrow(/not all mounted.*--privileged/);
});
