import { fork } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { linkOf, shell, TestNetwork } from "../../test/support/network.ts";
import { seedRepository, type TestServer } from "../../test/support/server.ts";
import { elapsedMs, quantile, type Row } from "../row.ts";
import { Rig } from "../sandbox/rig.ts";

const MIB = 2 ** 20;
const NO_LIMIT = { timeoutMs: 0, requestTimeoutMs: 0 };

async function medianOf(count: number, measure: (index: number) => Promise<number>): Promise<number> {
  const samples: number[] = [];
  while (samples.length < count) samples.push(await measure(samples.length));
  return quantile(samples, 0.5);
}

const exec: Row = {
  id: "exec",
  unit: "ms",
  rounds: 9,
  async prepare({ small, directory, cleanup }) {
    const apiKey = `e2b_${randomBytes(20).toString("hex")}`;
    await seedRepository(join(directory, "repository"));
    const server = fork(join(import.meta.dirname, "../envd/probed-server.ts"), [directory, apiKey]);
    const exited = once(server, "exit");
    cleanup.defer(async () => {
      if (server.connected) server.disconnect();
      await exited;
    });
    const answer = async (): Promise<number> => {
      const [figure] = await Promise.race([once(server, "message"), exited]);
      if (server.exitCode !== null || server.signalCode !== null) throw new Error("The server has ended.");
      return figure;
    };
    const port = await answer();
    const url = `http://127.0.0.1:${port}`;
    const addresses = { E2B_API_URL: url, E2B_SANDBOX_URL: url, E2B_VOLUME_API_URL: url };
    Object.assign(process.env, addresses, { E2B_DOMAIN: `localhost:${port}` });
    const sandbox = await Sandbox.create({ apiKey, timeoutMs: 3600_000 });

    const throughSdk = (): Promise<number> => elapsedMs(() => sandbox.commands.run("true"));
    const straight = (): Promise<number> => {
      server.send({ sandboxId: sandbox.sandboxId, argv: ["/bin/bash", "-l", "-c", "true"] });
      return answer();
    };
    const added = async (index: number): Promise<number> =>
      index % 2 === 0 ? (await throughSdk()) - (await straight()) : -(await straight()) + (await throughSdk());
    const health = (): Promise<number> => elapsedMs(async () => (await fetch(`${url}/health`)).arrayBuffer());
    const pairs = small ? 2 : 40;
    await medianOf(5 * pairs, added);
    await medianOf(5 * pairs, health);
    return { value: () => medianOf(pairs, added), baseline: () => medianOf(pairs, health) };
  },
};

const upload: Row = {
  id: "upload",
  unit: "MB/s",
  rounds: 5,
  async prepare(context) {
    const sandbox = await (await Rig.start(context)).create();
    const mebibytes = context.small ? 2 : 256;
    const content = new Blob([randomBytes(mebibytes * MIB)]);
    const rate = async (write: () => Promise<unknown>): Promise<number> => {
      await sandbox.commands.run("rm -f file; sync", NO_LIMIT);
      return (mebibytes * MIB) / 1000 / (await elapsedMs(write));
    };
    const value = () => rate(() => sandbox.files.write("file", content, NO_LIMIT));
    const baseline = () =>
      rate(() => sandbox.commands.run(`dd if=/dev/zero of=file bs=1M count=${mebibytes}`, NO_LIMIT));
    // The first to fill the guest's page cache would also pay for the host's pages under it.
    await baseline();
    return { value, baseline };
  },
};

async function peakMebibytes({ pid }: TestServer): Promise<number> {
  return Number(/VmHWM:\s+(\d+)/.exec(await readFile(`/proc/${pid}/status`, "utf8"))?.[1]) / 1024;
}

const uploadMemory: Row = {
  id: "upload-memory",
  unit: "MiB",
  rounds: 2,
  async prepare(context) {
    const rig = await Rig.start(context);
    const block = randomBytes(MIB);
    const peakDuring = async (mebibytes: number): Promise<number> => {
      // A new process, so that its peak is this upload's.
      await rig.server.signal("SIGTERM");
      await rig.server.launch();
      return rig.withSandbox(async (sandbox) => {
        await sandbox.files.write("file", ReadableStream.from(Array(mebibytes).fill(block)), NO_LIMIT);
        return peakMebibytes(rig.server);
      });
    };
    return { value: () => peakDuring(context.small ? 4 : 2048), baseline: () => peakDuring(context.small ? 1 : 200) };
  },
};

const proxy: Row = {
  id: "proxy",
  unit: "requests/s",
  rounds: 7,
  async prepare({ small, cleanup }) {
    const network = cleanup.use(await TestNetwork.start());
    const server = cleanup.use(await network.startServer());
    const sandbox = await Sandbox.create({ ...server.sdk, timeoutMs: 3600_000 });
    const { address } = await linkOf(server, sandbox);
    await sandbox.files.write("page.txt", "a".repeat(1024));
    const listening = "until : >/dev/tcp/127.0.0.1/8000; do sleep 0.1; done";
    await sandbox.commands.run(`python -m http.server 8000 >/dev/null 2>&1 & ${listening}`, NO_LIMIT);
    const rate = async (target: string): Promise<number> => {
      const load = `-q -k -c 4 -n ${small ? 4 : 400} -H 'Host: ${sandbox.getHost(8000)}'`;
      const report = await shell(network.host, `ab ${load} http://${target}/page.txt`);
      if (!/Failed requests: +0\n/.test(report) || report.includes("Non-2xx")) throw new Error(report);
      return Number(/Requests per second: +([\d.]+)/.exec(report)?.[1]);
    };
    const contest = { value: () => rate(`127.0.0.1:${server.port}`), baseline: () => rate(`${address}:8000`) };
    await contest.value();
    await contest.baseline();
    return contest;
  },
};

export const rows: Row[] = [exec, upload, uploadMemory, proxy];
