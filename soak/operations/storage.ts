// Volumes and shared workspaces.
import assert from "node:assert/strict";
import { readFile, rm } from "node:fs/promises";
import { basename, join } from "node:path";
import { Volume } from "e2b";
import type { Client, Member, VolumeModel } from "../client.ts";
import { assertBytes, bytesOf, digestOf, KEYS, ROOT, sh, VOLUME, without } from "../contents.ts";
import { WORKSPACE } from "../world.ts";
import type { Operation } from "./operation.ts";

const VOLUME_NAME = "data";
const WORK = "/mnt/work";
/** The docs say "a few seconds". */
const SHARING_MS = 30_000;

async function volumeOf(client: Client): Promise<VolumeModel> {
  const existing = async (): Promise<Volume | undefined> => {
    const [found] = await Volume.list(client.sdk);
    return found && Volume.connect(found.volumeId, client.sdk);
  };
  client.volume ??= {
    volume: await client.change(() => Volume.create(VOLUME_NAME, client.sdk), existing),
    contents: new Map(),
  };
  return client.volume;
}

/** Mounts `name` at the path, or with none unmounts. */
async function setMount(client: Client, { sandbox }: Member, path: string, name?: string): Promise<void> {
  const route = `/sandboxes/${sandbox.sandboxId}/volumes`;
  const request = async (): Promise<true> => {
    await (name ? client.ask(`POST ${route}`, { name, path }) : client.ask(`DELETE ${route}?path=${path}`));
    return true;
  };
  await client.change(request, async () => {
    const { volumeMounts = [] } = await sandbox.getInfo(client.sdk);
    return volumeMounts.some((mount) => mount.path === path) === Boolean(name) || undefined;
  });
}

export async function verifyVolume(client: Client): Promise<void> {
  if (!client.volume) return;
  const { volume, contents } = client.volume;
  const names = (await client.call(() => volume.list("/"))).map(({ name }) => name);
  assert.deepEqual(names.sort(), [...contents.keys()].map((path) => basename(path)).sort());
  for (const [path, seed] of contents) {
    assertBytes(await client.call(() => volume.readFile(basename(path), { format: "bytes" })), seed, path);
  }
}

async function volumeContent(client: Client): Promise<void> {
  const model = await volumeOf(client);
  const [key, seed] = [client.random.pick(KEYS), client.newSeed()];
  await client.call(() => model.volume.writeFile(key, new Blob([bytesOf(seed)]), { force: true }));
  model.contents = new Map(model.contents).set(`${VOLUME}/${key}`, seed);
  await verifyVolume(client);
}

async function volumeMount(client: Client): Promise<void> {
  const model = await volumeOf(client);
  const member = model.holder ?? (await client.running());
  if (member.state === "paused") await client.resume(member);
  if (!model.holder) {
    await setMount(client, member, VOLUME, VOLUME_NAME);
    model.holder = member;
    // The mount replaces the copy that a fork or a snapshot gave it.
    member.contents = without(member.contents, VOLUME);
  }
  const [path, seed] = [`${VOLUME}/${client.random.pick(KEYS)}`, client.newSeed()];
  await client.call(() => member.sandbox.files.write(path, new Blob([bytesOf(seed)]), ROOT));
  model.contents = new Map(model.contents).set(path, seed);
  if (client.random.oneIn(2)) {
    await setMount(client, member, VOLUME);
    model.holder = undefined;
  }
  await client.verify(member);
}

async function workspace(client: Client): Promise<void> {
  const writer = await client.running();
  const sharers = new Set([writer, await client.running()]);
  for (const member of sharers) await setMount(client, member, WORK, WORKSPACE);
  const [name, seed] = [client.newName(client.team), client.newSeed()];
  const [path, onHost] = [`${WORK}/${name}`, join(client.world.workspace ?? "", name)];
  const bytes = bytesOf(seed);
  await client.call(() => writer.sandbox.files.write(`/tmp/shared`, new Blob([bytes]), ROOT));
  await client.call(() => sh(writer.sandbox, `busybox dd if=/tmp/shared of=${path} bs=1M conv=fsync`));
  for (const { sandbox } of sharers) {
    const reading = `busybox md5sum 2>/dev/null <${path} || true`;
    await client.until(`${sandbox.sandboxId} saw ${path}`, SHARING_MS, async () =>
      (await sh(sandbox, reading)).startsWith(digestOf(bytes)),
    );
  }
  await client.until(`the host had ${name}`, SHARING_MS, () =>
    readFile(onHost).then(
      (found) => found.equals(bytes),
      () => false,
    ),
  );
  for (const member of sharers) await setMount(client, member, WORK);
  await rm(onHost);
}

export const volumeOperations: Operation[] = [
  { name: "volume content", weight: 2, run: volumeContent },
  { name: "volume mount", weight: 4, run: volumeMount },
];

export const workspaceOperation: Operation = { name: "workspace", weight: 2, run: workspace };
