import { GetObjectCommand, ListObjectsV2Command, PutObjectCommand } from "@aws-sdk/client-s3";
import { Sandbox } from "e2b";
import { BUCKET, Minio } from "../../test/support/minio.ts";
import { TestServer } from "../../test/support/server.ts";
import { startSlowLink } from "../images/slow-link.ts";
import { elapsedMs, type Row } from "../row.ts";
import { Rig } from "../sandbox/rig.ts";

async function settledFloorMs(rig: Rig): Promise<number> {
  await rig.plainBase();
  await rig.settle();
  return rig.floorMs();
}

async function createMs(rig: Rig, template: string, command?: string): Promise<number> {
  await rig.settle();
  const startedAt = performance.now();
  const sandbox = await rig.create(template);
  if (command) await sandbox.commands.run(command);
  const elapsed = performance.now() - startedAt;
  await sandbox.kill();
  return elapsed;
}

const start: Row = {
  id: "start",
  unit: "ms",
  rounds: 9,
  async prepare(context) {
    const rig = await Rig.start(context);
    const { snapshotId: diskOnly } = await rig.withSandbox((sandbox) => sandbox.createSnapshot({ mode: "filesystem" }));
    return { value: () => createMs(rig, "base", "true"), baseline: () => createMs(rig, diskOnly, "true") };
  },
};

const createWarm: Row = {
  id: "create-warm",
  unit: "ms",
  rounds: 31,
  async prepare(context) {
    const rig = await Rig.start(context);
    return { value: () => createMs(rig, "base"), baseline: () => settledFloorMs(rig) };
  },
};

const resume: Row = {
  id: "resume",
  unit: "ms",
  rounds: 15,
  async prepare(context) {
    const rig = await Rig.start(context);
    const value = (): Promise<number> =>
      rig.withSandbox(async (sandbox) => {
        await sandbox.pause();
        await rig.untilPublished(`/sandboxes/${sandbox.sandboxId}`);
        await rig.settle();
        return elapsedMs(() => sandbox.connect());
      });
    return { value, baseline: () => settledFloorMs(rig) };
  },
};

const fork: Row = {
  id: "fork-16",
  unit: "ms",
  rounds: 7,
  async prepare(context) {
    const rig = await Rig.start(context);
    const count = context.small ? 2 : 16;
    const value = (): Promise<number> =>
      rig.withSandbox(async (sandbox) => {
        await rig.settle();
        const startedAt = performance.now();
        const children = await sandbox.fork({ count });
        const elapsed = performance.now() - startedAt;
        await Promise.all(children.map((child) => (child instanceof Error ? Promise.reject(child) : child.kill())));
        return elapsed;
      });
    const baseline = async (): Promise<number> => {
      let total = await settledFloorMs(rig);
      for (let more = 1; more < count; more++) total += await rig.floorMs();
      return total;
    };
    return { value, baseline };
  },
};

/** Makes a paused sandbox one that has nothing to prefetch. */
async function removeTraces({ client }: Minio, sandboxId: string): Promise<void> {
  const listing = await client.send(new ListObjectsV2Command({ Bucket: BUCKET, Prefix: `bench/paused/${sandboxId}/` }));
  const object = { Bucket: BUCKET, Key: listing.Contents?.[0].Key };
  const document = JSON.parse(
    (await (await client.send(new GetObjectCommand(object))).Body?.transformToString()) ?? "",
  );
  document.content.traces = [];
  await client.send(new PutObjectCommand({ ...object, Body: JSON.stringify(document) }));
}

const resumeRemote: Row = {
  id: "resume-remote",
  unit: "ms",
  rounds: 5,
  async prepare(context) {
    const minio = context.cleanup.use(await Minio.start());
    await minio.seed("bench");
    const link = context.cleanup.use(await startSlowLink(minio.port));
    const optionsFor = (port: number): { args: string[]; env: Record<string, string>; seeded: false } => ({
      args: ["--repository", minio.repository("bench", port)],
      env: minio.env,
      seeded: false,
    });
    const home = await Rig.start(context, optionsFor(minio.port));
    const resumeMs = async (prefetch: boolean): Promise<number> => {
      const paused = await home.create();
      await paused.commands.run("echo kept > file");
      await paused.pause();
      await home.untilPublished(`/sandboxes/${paused.sandboxId}`);
      if (!prefetch) await removeTraces(minio, paused.sandboxId);
      await using empty = await TestServer.start(optionsFor(Number(link.host.split(":")[1])));
      return await elapsedMs(async () => (await Sandbox.connect(paused.sandboxId, empty.sdk)).commands.run("cat file"));
    };
    return { value: () => resumeMs(true), baseline: () => resumeMs(false) };
  },
};

export const rows: Row[] = [start, createWarm, resume, fork, resumeRemote];
