// The driver without Firecracker, which needs KVM. The lab's contract sends these same requests to a real one.
import { createHash } from "node:crypto";
import { once } from "node:events";
import { mkdir, mkdtempDisposable, readdir, writeFile } from "node:fs/promises";
import { createServer, type RequestListener, type Server } from "node:http";
import { type AddressInfo, connect } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer, text } from "node:stream/consumers";
import { gzipSync } from "node:zlib";
import { pack } from "tar-stream";
import { describe, expect, test } from "vitest";
import { whyIncompatible } from "../../src/vmm/compatibility.ts";
import { FirecrackerApi } from "../../src/vmm/firecracker-api.ts";
import { ensureFirecracker, findFirecracker } from "../../src/vmm/firecracker-release.ts";
import * as requests from "../../src/vmm/firecracker-requests.ts";
import { guestFeatures, inspectHostCpu } from "../../src/vmm/host-cpu.ts";
import { decide } from "../../src/vmm/open.ts";
import { ACCEPTED } from "./accepted-requests.ts";
import { LIMITS, SHAPE } from "./shape.ts";

const scratch = () => mkdtempDisposable(join(tmpdir(), "varve-firecracker-"));
const standIn = (version: string): string => `#!/bin/sh\necho Firecracker v${version}\n`;
const cpuWith = (flags: string, hasKvmNode = true) => inspectHostCpu(`flags\t: ${flags}\n`, () => hasKvmNode);

async function listen(handler: RequestListener): Promise<Server> {
  const server = createServer(handler).listen(0, "127.0.0.1");
  await once(server, "listening");
  return server;
}
const portOf = (server: Server): number => (server.address() as AddressInfo).port;
const apiOf = (server: Server) => new FirecrackerApi(async () => connect(portOf(server), "127.0.0.1"));

describe("requests", () => {
  test("are those that Firecracker 1.16.1 accepted", async () => {
    const seen: string[] = [];
    await using server = await listen(async (request, response) => {
      seen.push(`${request.method} ${request.url} ${await text(request)}`);
      response.writeHead(204).end();
    });
    const { bootRequests, limitRequests, stopRequest, resumeRequest, saveRequest, loadRequest } = requests;
    const api = apiOf(server);
    await Promise.all([
      api.send(...bootRequests(SHAPE, cpuWith("svm"))),
      api.send(stopRequest, resumeRequest, saveRequest, loadRequest, requests.resetVsockRequest),
      api.send(...limitRequests({}), ...limitRequests(LIMITS)),
    ]);
    expect(seen).toEqual(ACCEPTED);
  });

  test("stop at a refusal, whose reason is kept short and printable", async () => {
    let count = 0;
    await using server = await listen((_request, response) => {
      response.writeHead(400).end(count++ === 0 ? '{"fault_message":"No such drive"}' : "\x1b[2J".repeat(100_000));
    });
    const api = apiOf(server);
    await expect(api.send(...requests.limitRequests({}))).rejects.toThrow(
      /refused PATCH \/drives\/root: No such drive$/,
    );
    expect(count).toBe(1);
    await expect(api.send(requests.stopRequest)).rejects.toThrow(/^[ -~]{100,2100}$/);
  });

  test("fail as the VM's when it hangs up", async () => {
    await using server = await listen((request) => request.socket.destroy());
    await expect(apiOf(server).send(requests.stopRequest)).rejects.toMatchObject({ code: "VM_FAILED" });
  });
});

describe("the choice", () => {
  test("is Firecracker on KVM, then QEMU on KVM, then emulation, and says why", async () => {
    await using directory = await scratch();
    const options = { cacheDirectory: directory.path };
    const env = { PATH: directory.path };
    const program = join(directory.path, "firecracker");
    const outcome = async (...args: Parameters<typeof decide>) => {
      const { cpu, firecracker } = await decide(...args);
      return `${firecracker ? "firecracker" : "qemu"} ${cpu.accelerator}: ${cpu.reason}`;
    };
    const kvm = cpuWith("fpu vmx");
    expect(await outcome(options, kvm, env)).toBe("qemu kvm: the CPU has vmx and Firecracker is not installed");
    await expect(decide({ ...options, choice: "firecracker" }, kvm, env)).rejects.toThrow(/not installed.*varve setup/);
    await writeFile(program, standIn("1.7.0"), { mode: 0o755 });
    expect(await outcome(options, kvm, env)).toMatch(/^qemu kvm: .* is 1\.7\.0, and Varve needs 1\.16$/);
    await writeFile(program, standIn("1.16.1"));
    expect(await outcome(options, kvm, env)).toMatch(/^qemu kvm: .* has no jailer beside it$/);
    await expect(decide(options, kvm, { VARVE_FIRECRACKER: program })).rejects.toThrow(/no jailer.*VARVE_FIRECRACKER/);
    await writeFile(join(directory.path, "jailer"), "");
    expect(await outcome(options, kvm, env)).toBe("firecracker kvm: the CPU has vmx");
    expect(await outcome({ ...options, choice: "qemu" }, kvm, env)).toBe("qemu kvm: the CPU has vmx and --vmm is qemu");
    expect(await outcome(options, cpuWith("svm", false), env)).toMatch(/^qemu tcg: .* there is no \/dev\/kvm$/);
    expect(await outcome(options, cpuWith("fpu svm_lock"), env)).toBe("qemu tcg: the CPU has neither vmx nor svm");
    await expect(decide({ ...options, choice: "firecracker" }, cpuWith("fpu"), env)).rejects.toThrow(/needs KVM/);
  });
});

test("a snapshot needs the CPU's instructions, and not what the host's kernel or firmware has turned on", () => {
  const vmm = { name: "firecracker", version: "1.16.1", accelerator: "kvm", hardware: 1, cpuVendor: "GenuineIntel" };
  const on = (flags: string) => ({ ...vmm, cpuFeatures: guestFeatures(cpuWith(flags)) });
  const saved = on("vmx avx2 smep ssbd pti invpcid_single hwp_epp cqm_llc tsc_known_freq");
  expect(whyIncompatible(saved, on("vmx avx2 smep ssbd"))).toBeUndefined();
  expect(whyIncompatible(saved, on("vmx pti"))).toBe("this host's CPU lacks avx2, smep, ssbd");
});

describe("the download", () => {
  const ARCHIVE = "/firecracker-v1.16.1-x86_64.tgz";

  async function release(...programs: string[]): Promise<Record<string, Buffer | string>> {
    const tar = pack();
    for (const name of programs) {
      tar.entry({ name: `release-v1.16.1-x86_64/${name}-v1.16.1-x86_64` }, standIn("1.16.1"));
      tar.entry({ name: `release-v1.16.1-x86_64/${name}-v1.16.1-x86_64.debug` }, "symbols");
    }
    tar.finalize();
    const archive = gzipSync(await buffer(tar));
    const checksum = `${createHash("sha256").update(archive).digest("hex")}  ${ARCHIVE.slice(1)}\n`;
    return { [ARCHIVE]: archive, [`${ARCHIVE}.sha256.txt`]: checksum };
  }

  test("keeps only a whole release with its published checksum, and is made only when it is needed", async () => {
    let files: Record<string, Buffer | string> = {};
    await using server = await listen(({ url = "" }, response) =>
      response.writeHead(url in files ? 200 : 404).end(files[url]),
    );
    await using directory = await scratch();
    const cache = { directory: join(directory.path, "cache"), report: () => {} };
    await mkdir(cache.directory);
    const ensure = (env = {}) => ensureFirecracker(cache, env, `http://127.0.0.1:${portOf(server)}`);

    await ensure({ VARVE_FIRECRACKER: "/opt/firecracker" });
    await expect(ensure()).rejects.toThrow(/Cannot download .* 404.*VARVE_FIRECRACKER/);
    files = { ...(await release("firecracker", "jailer")), [ARCHIVE]: (await release("firecracker"))[ARCHIVE] };
    await expect(ensure()).rejects.toThrow(/does not have the checksum/);
    files = await release("firecracker");
    await expect(ensure()).rejects.toThrow(/has no jailer/);
    expect(await readdir(cache.directory)).toEqual(["firecracker-1.16.1.lock"]);

    files = await release("firecracker", "jailer");
    await ensure();
    files = {};
    await ensure();
    const entry = join(cache.directory, "firecracker-1.16.1");
    expect(await findFirecracker(cache.directory, {})).toMatchObject({
      jailer: join(entry, "jailer"),
      version: "1.16.1",
    });
    await ensureFirecracker(
      { ...cache, directory: join(directory.path, "other") },
      { PATH: entry },
      `http://127.0.0.1:${portOf(server)}`,
    );
  });
});
