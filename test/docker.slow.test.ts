import { Sandbox, Template } from "e2b";
import { expect, test } from "vitest";
import { BASE_IMAGE } from "../packages/runtime/src/host/base-image.ts";
import { defaultCacheDirectory } from "../packages/runtime/src/host/cache.ts";
import { ensureDebianImage } from "../packages/runtime/src/host/debian-image.ts";
import { eventually, forkOf, sh } from "./support/guests.ts";
import { TestServer } from "./support/server.ts";

/** As `RUN apt-get install docker.io` would give, for a guest with no network. */
const IMAGE = { ...BASE_IMAGE, name: "docker", packages: [...BASE_IMAGE.packages, "docker.io", "busybox-static"] };
/** Counts its requests in memory, so a container that had been started again would show. */
const COUNTER = "n=0; while :; do n=$((n + 1)); echo $n | /busybox nc -l -p 80 >/dev/null; done";

test("Debian's Docker runs a container, which still runs after a fork", { timeout: 1800_000 }, async () => {
  const layout = await ensureDebianImage({ directory: defaultCacheDirectory(), report: () => {} }, IMAGE);
  await using server = await TestServer.start();
  await server.varve("pull", `oci:${layout}`, "--name", "docker-packages");
  const template = Template()
    .fromTemplate("docker-packages")
    .setEnvs({ VARVE_INIT: "systemd" })
    .setReadyCmd("sudo docker info");
  await Template.build(template, "docker", server.sdk);

  const sandbox = await Sandbox.create("docker", { ...server.sdk, timeoutMs: 3600_000 });
  expect(await sh(sandbox, "sudo docker info --format '{{.Driver}} {{.CgroupVersion}}'")).toBe("overlay2 2");
  await sh(sandbox, "tar -cC /bin busybox | sudo docker import - tiny");
  await sh(sandbox, `sudo docker run -d --name counter --memory 64m -p 8080:80 tiny /busybox sh -c '${COUNTER}'`);
  // Through the guest's own NAT and bridge. Docker's proxy serves only loopback.
  const count = (on: Sandbox): Promise<string> => sh(on, "cat </dev/tcp/172.17.0.1/8080");
  expect(await eventually(() => count(sandbox))).toBe("1");

  const [child] = await forkOf(sandbox, 1);
  for (const expected of ["2", "3"]) expect(await eventually(() => count(child))).toBe(expected);
  expect(await eventually(() => count(sandbox))).toBe("2");
  expect(await sh(child, "sudo docker exec counter /busybox cat /sys/fs/cgroup/memory.max")).toBe(`${64 << 20}`);
  expect(await sh(child, "sudo docker run --rm tiny /busybox echo another")).toBe("another");
});
