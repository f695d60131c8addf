// VMs on a real block daemon and real links, with none of the runtime's records or lifecycle around them.
import assert from "node:assert/strict";
import { mkdir, mkdtempDisposable, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { packRawImage } from "@varve/overlaybd";
import { type Attachment, type AttachRequest, BlockDaemon, type FrontEnd } from "@varve/ublk";
import { pino } from "pino";
import { Guest } from "../../src/guest/index.ts";
import { buildInitramfs } from "../../src/guest/initramfs.ts";
import { newId } from "../../src/ids.ts";
import { captureMemory } from "../../src/machine/memory-capture.ts";
import { Network } from "../../src/network/network.ts";
import type { Vm, Vmm, VmShape } from "../../src/vmm/vmm.ts";
import { KERNEL, makeDisk } from "../guest/bare-vm.ts";
import { SHAPE } from "./shape.ts";

const ANSWER_MS = 600_000;

export interface Saved {
  readonly disk: readonly string[];
  readonly memory: readonly string[];
  readonly statePath: string;
}

export interface Setting {
  readonly vmm: Vmm;
  readonly disk: FrontEnd;
  readonly memory: FrontEnd;
}

const locate = (paths: readonly string[]): AttachRequest["lowers"] => paths.map((path) => ({ type: "file", path }));

function connectGuest(vm: Vm): Promise<Guest> {
  const defaults = { env: {}, user: "", workingDir: "" };
  const options = { hostname: "contract", defaults, reseed: true, signal: AbortSignal.timeout(ANSWER_MS) };
  return vm.connectAgent().then((socket) => Guest.connect(socket, options));
}

export class TestVm implements AsyncDisposable {
  vm: Vm;
  guest: Guest;
  readonly shape: VmShape;
  readonly #rig: Rig;
  readonly #disk: Attachment;
  readonly #mapped: readonly string[];
  readonly #resources: AsyncDisposableStack;
  readonly #captured: string[] = [];
  #released = false;

  constructor(
    rig: Rig,
    parts: { vm: Vm; guest: Guest; shape: VmShape; disk: Attachment; mapped: readonly string[] },
    resources: AsyncDisposableStack,
  ) {
    this.vm = parts.vm;
    this.guest = parts.guest;
    this.shape = parts.shape;
    this.#rig = rig;
    this.#disk = parts.disk;
    this.#mapped = parts.mapped;
    this.#resources = resources;
  }

  async sh(script: string): Promise<string> {
    const { exitCode, stdout, stderr } = await this.guest.run(["/bin/sh", "-ec", script]);
    assert.equal(exitCode, 0, stderr);
    return stdout.trim();
  }

  /** It runs on afterwards. */
  async save(): Promise<Saved> {
    const [layer, statePath, path] = [this.#rig.newPath(), this.#rig.newPath(), this.#rig.newPath()];
    await this.vm.stop();
    const { lowers } = await this.#rig.daemon.snapshot(this.#disk.id, { path });
    await this.vm.save(statePath, (pages) => captureMemory(pages, this.#captured, layer));
    this.#captured.push(layer);
    await this.vm.confirmSave();
    await this.vm.resume();
    const disk = lowers.flatMap((lower) => (lower.type === "file" ? [lower.path] : []));
    return { disk, memory: [...this.#mapped, ...this.#captured], statePath };
  }

  /** As when its server dies. */
  release(): void {
    this.#released = true;
    this.guest.close();
    this.vm.release();
  }

  async takeBack(vm: Vm): Promise<void> {
    this.#released = false;
    this.vm = vm;
    await vm.resume();
    this.guest = await connectGuest(vm);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.guest.close();
    if (!this.#released) await this.vm.kill();
    await this.#resources.disposeAsync();
  }
}

export class Rig implements AsyncDisposable {
  readonly directory: string;
  readonly daemon: BlockDaemon;
  readonly #network: Network;
  readonly #resources: AsyncDisposableStack;

  private constructor(directory: string, daemon: BlockDaemon, network: Network, resources: AsyncDisposableStack) {
    this.directory = directory;
    this.daemon = daemon;
    this.#network = network;
    this.#resources = resources;
  }

  static async start(): Promise<Rig> {
    await using resources = new AsyncDisposableStack();
    const { path } = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-vmm-")));
    const daemon = await BlockDaemon.start({ directory: join(path, "block"), workers: 1 });
    resources.defer(() => daemon.shutdown());
    const options = { mode: "none", directory: join(path, "network"), logger: pino({ enabled: false }) } as const;
    const network = resources.use(await Network.open(options));
    await writeFile(join(path, "initramfs"), await buildInitramfs(KERNEL), { mode: 0o600 });
    await packRawImage(await makeDisk(path, {}, 128), join(path, "image"));
    return new Rig(path, daemon, network, resources.move());
  }

  get machines(): string {
    return join(this.directory, "machines");
  }

  newPath(): string {
    return join(this.directory, newId());
  }

  /** Boots BusyBox, or loads what was saved. */
  async launch({ vmm, ...frontEnds }: Setting, saved?: Saved): Promise<TestVm> {
    await using resources = new AsyncDisposableStack();
    const attach = async (request: AttachRequest): Promise<Attachment> =>
      resources.adopt(await this.daemon.attach(request), ({ id }) => this.daemon.detach(id));
    const id = newId();
    const directory = join(this.machines, id);
    await mkdir(directory, { recursive: true });
    const lowers = locate(saved?.disk ?? [join(this.directory, "image")]);
    const disk = await attach({ kind: "disk", lowers, upper: join(directory, "upper"), frontEnd: frontEnds.disk });
    const rack = await attach({ kind: "disk", lowers: [], size: 2 ** 30, upper: this.newPath(), frontEnd: "fuse" });
    const link = resources.use(await this.#network.take(id));
    const shape = { ...SHAPE, directory, disk, rack, networkNamespace: link.namespacePath };
    const files = { kernelPath: resolve(KERNEL, "vmlinux"), initramfsPath: join(this.directory, "initramfs") };
    const memory =
      saved && (await attach({ kind: "memory", lowers: locate(saved.memory), frontEnd: frontEnds.memory }));
    const vm = memory
      ? await vmm.load({ ...shape, memoryPath: memory.path, statePath: saved.statePath })
      : await vmm.boot({ ...shape, ...files });
    const guest = await connectGuest(vm).catch(async (cause) => {
      await vm.kill();
      throw new Error(`The guest did not answer: ${await vm.exited}`, { cause });
    });
    return new TestVm(this, { vm, guest, shape, disk, mapped: saved?.memory ?? [] }, resources.move());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#resources.disposeAsync();
  }
}
