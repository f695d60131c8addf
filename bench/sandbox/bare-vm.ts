import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import { open, readFile, rm, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Stack } from "@varve/overlaybd";
import { Guest } from "@varve/runtime";
import { launch, type Step } from "../../packages/runtime/src/jail/launcher.ts";
import { keys, type PublishedBlob, snapshotDocumentSchema } from "../../packages/runtime/src/repository/documents.ts";
import { TAP_NAME } from "../../packages/runtime/src/vmm/vmm.ts";
import { bareFirecracker, bareQemu } from "./bare-vmms.ts";

const CHUNK_BYTES = 2 ** 20;

/** A snapshot as plain files, which is all that a VMM needs. */
export interface PlainSnapshot {
  readonly directory: string;
  readonly cpuCount: number;
  readonly memoryMiB: number;
  readonly statePath: string;
  readonly vmm: string;
}

async function flatten(layers: string[], path: string): Promise<void> {
  await using stack = await Stack.open(layers);
  await using file = await open(path, "w");
  await file.truncate(stack.size);
  const buffer = Buffer.alloc(CHUNK_BYTES);
  for (const { position, length, zeroed } of stack.extents()) {
    for (let done = 0; !zeroed && done < length; done += CHUNK_BYTES) {
      const bytes = Math.min(CHUNK_BYTES, length - done);
      await stack.read(position + done, bytes, buffer, 0);
      await file.write(buffer, 0, bytes, position + done);
    }
  }
  await file.sync();
}

export async function toPlainFiles(repository: string, snapshotId: string, directory: string): Promise<PlainSnapshot> {
  const document = JSON.parse(await readFile(join(repository, keys.snapshot(snapshotId)), "utf8"));
  const { disk, memory, cpuCount, memoryMiB } = snapshotDocumentSchema.parse(document).content;
  if (!memory) throw new Error("The snapshot has no memory.");
  const pathOf = ({ digest }: PublishedBlob): string => join(repository, keys.blob(digest));
  await flatten(disk.map(pathOf), join(directory, "disk"));
  await flatten(memory.layers.map(pathOf), join(directory, "memory"));
  return { directory, cpuCount, memoryMiB, statePath: pathOf(memory.state), vmm: memory.vmm.name };
}

export interface BareVm extends AsyncDisposable {
  readonly guest: Guest;
  /** From the spawn to the agent's first answer. */
  readonly startMs: number;
  /** The VMM's own full snapshot of the stopped VM, to a file. Gives the time that it took. */
  saveFully(): Promise<number>;
}

/** A namespace with a tap and nothing else. */
async function emptyNetwork(cleanup: AsyncDisposableStack): Promise<string> {
  const script = `ip tuntap add ${TAP_NAME} mode tap && echo && read _`;
  const holder = cleanup.use(spawn("unshare", ["--net", "sh", "-c", script], { stdio: ["pipe", "pipe", "inherit"] }));
  await once(holder.stdout, "readable");
  return `/proc/${holder.pid}/ns/net`;
}

/**
 * The VMM that saved the snapshot, with the product's devices, and no jail or anything else of Varve. `ownDefaults`
 * leaves it its huge pages, QEMU its own size of translation cache, and Firecracker without a log of dirty pages.
 */
export async function startBareVm(
  snapshot: PlainSnapshot,
  networkNamespace?: string,
  { ownDefaults = false } = {},
): Promise<BareVm> {
  await using cleanup = new AsyncDisposableStack();
  const directory = mkdtempSync(join(snapshot.directory, "vm-"));
  cleanup.defer(() => rm(directory, { recursive: true }));
  await symlink(join(snapshot.directory, "disk"), join(directory, "root"));
  await writeFile(join(directory, "rack"), Buffer.alloc(4096));
  const setting = { ...snapshot, directory, memoryPath: join(snapshot.directory, "memory"), ownDefaults };
  const vmm = await (snapshot.vmm === "firecracker" ? bareFirecracker : bareQemu)(setting);
  const steps: Step[] = [["network", networkNamespace ?? (await emptyNetwork(cleanup))]];
  if (!ownDefaults) steps.push(["small-pages"]);

  const startedAt = performance.now();
  const launched = cleanup.use(await launch(directory, [...steps, ...vmm.steps], vmm.command));
  cleanup.defer(async () => {
    launched.process.kill("SIGKILL");
    await launched.process.exited;
  });
  launched.proceed();
  const defaults = { env: {}, user: "", workingDir: "" };
  const options = { hostname: "bare", defaults, reseed: true, signal: AbortSignal.timeout(60_000) };
  const guest = await Guest.connect(await vmm.connectAgent(options.signal), options);
  const startMs = performance.now() - startedAt;
  cleanup.defer(() => guest.close());
  const resources = cleanup.move();
  return { guest, startMs, saveFully: vmm.saveFully, [Symbol.asyncDispose]: () => resources.disposeAsync() };
}
