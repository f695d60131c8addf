// What every VMM driver must do. The tests share VMs and run in order, because the lab is slow.
import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { existsSync, statSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { basename } from "node:path";
import { setTimeout } from "node:timers/promises";
import { ProcessHandle } from "@varve/native";
import { privateBytesOf } from "../../src/density/process-usage.ts";
import { GUEST_MAC } from "../../src/vmm/vmm.ts";
import { accessToMemory, assertConfined, cgroupsOf, statusOf } from "./confinement.ts";
import type { Rig, Saved, Setting, TestVm } from "./rig.ts";
import { LIMITS } from "./shape.ts";

const MiB = 2 ** 20;

/** Vitest runs the contract on the host, and Node's own runner in the lab. */
export interface Runner {
  test(name: string, body: () => Promise<void>): unknown;
  after(body: () => Promise<void>): unknown;
}

async function until(condition: () => boolean): Promise<void> {
  for (const deadline = Date.now() + 100_000; !condition(); await setTimeout(50)) {
    assert.ok(Date.now() < deadline, `Never true: ${condition}`);
  }
}

export function vmmContract({ test, after }: Runner, rig: Rig, setting: Setting): void {
  const { vmm } = setting;
  const running = new AsyncDisposableStack();
  after(() => running.disposeAsync());
  const launch = async (saved?: Saved): Promise<TestVm> => running.use(await rig.launch(setting, saved));
  const devices = [
    ...(vmm.identity.accelerator === "kvm" ? ["/dev/kvm"] : []),
    ...(vmm.identity.name === "firecracker" ? ["/dev/net/tun", "/dev/urandom"] : []),
    ...(setting.disk === "ublk" ? ["/root"] : []),
  ];
  /** The first is read from the disk itself, and the second is only in memory. */
  const NOTES = "echo 3 >/proc/sys/vm/drop_caches; echo $(cat /note) / $(cat /dev/shm/note)";
  const note = (word: string): string => `echo ${word} >>/note; sync; echo ${word} >>/dev/shm/note`;
  let parent: TestVm;
  let children: TestVm[];
  let latest: Saved;

  test("it boots with two disks, a network interface and a console, and runs commands", async () => {
    parent = await launch();
    const heard: string[] = [];
    using _listening = parent.vm.console().listen((text) => heard.push(text));
    const facts = "cat /sys/block/vdb/size /sys/class/net/eth0/address; nproc; echo hello console >/dev/console";
    assert.equal(await parent.sh(facts), `${2 ** 21}\n${GUEST_MAC}\n1`);
    await until(() => heard.join("").includes("hello console"));
    assert.match(parent.vm.console().tail(), /hello console/);
    assertConfined(parent, devices);
  });

  test("a stopped guest does nothing until it is resumed", async () => {
    await parent.vm.resume();
    await parent.vm.stop();
    await parent.vm.stop();
    const answer = parent.sh("echo awake");
    assert.equal(await Promise.race([answer, setTimeout(500, "asleep")]), "asleep");
    await parent.vm.resume();
    assert.equal(await answer, "awake");
  });

  test("snapshots are incremental, and one that fails costs the next one nothing", async () => {
    await parent.sh(`${note("one")}; sleep 9999 >/dev/null 2>&1 &`);
    await parent.save();
    await parent.sh(note("two"));
    await parent.vm.stop();
    await assert.rejects(
      parent.vm.save(rig.newPath(), () => Promise.reject(new Error("no room"))),
      /no room/,
    );
    await parent.vm.resume();
    latest = await parent.save();
    const [first, second] = latest.memory.map((path) => statSync(path).size);
    assert.ok(second < first / 4, `${first} bytes, and then ${second}`);
  });

  test("forks have their parent's disk, memory and processes, and then go their own ways", async () => {
    children = [await launch(latest), await launch(latest)];
    for (const [index, each] of [parent, ...children].entries()) await each.sh(`${note(`n${index}`)}; pidof sleep`);
    for (const [index, each] of [parent, ...children].entries()) {
      assert.equal(await each.sh(NOTES), `one two n${index} / one two n${index}`);
    }
    assert.notDeepEqual(await children[0].vm.touchedMemory(), []);
  });

  test("each VMM has its own user, and cannot write to the memory that they share", async () => {
    for (const child of children) {
      assertConfined(child, devices);
      assert.deepEqual(accessToMemory(child.vm.pid), ["rw-p", "r"]);
    }
    assert.equal(new Set([parent, ...children].map(({ vm }) => statusOf(`${vm.pid}`, "Uid"))).size, 3);
  });

  test("a guest that panics ends its VM alone, which says why and leaves no cgroup", async () => {
    const cgroups = cgroupsOf(parent.vm.pid);
    const crash = parent.sh("echo c >/proc/sysrq-trigger");
    await assert.rejects(crash, { code: "GUEST_CLOSED" });
    assert.match(await parent.vm.exited, /Kernel panic.* in .*panic < sysrq_handle_crash/);
    assert.deepEqual(cgroups.filter(existsSync), []);
  });

  test("memory that a guest frees goes back to the host", async () => {
    const [{ vm }] = children;
    await children[0].sh("dd if=/dev/zero of=/dev/shm/fill bs=1M count=48");
    const full = privateBytesOf(vm.pid);
    assert.ok(full > 48 * MiB, `${full}`);
    await children[0].sh("rm /dev/shm/fill");
    await until(() => privateBytesOf(vm.pid) < full - 16 * MiB);
  });

  test("streams in both directions go on through snapshots", async () => {
    const [child] = children;
    const sent = randomBytes(3 * MiB);
    const { processes } = child.guest;
    using cat = await processes.spawn(["/bin/cat"], { stdin: true });
    const writing = processes.write(cat.pid, sent).then(() => processes.closeInput(cat.pid));
    const received = createHash("sha256");
    let [bytes, saves] = [0, 0];
    for await (const event of cat) {
      if (event.type === "exit") break;
      received.update(event.data);
      bytes += event.data.length;
      if (bytes > saves * MiB) [latest, saves] = [await child.save(), saves + 1];
    }
    await writing;
    assert.deepEqual([saves, received.digest("hex")], [3, createHash("sha256").update(sent).digest("hex")]);
  });

  test("disk limits hold a guest back, and a later generation starts without them", async () => {
    const [child] = children;
    const read = (count: number): string => `dd if=/dev/vdb of=/dev/null iflag=direct bs=4k count=${count}`;
    await child.vm.limitDisks(LIMITS);
    const startedAt = Date.now();
    await child.sh(read(25));
    assert.ok(Date.now() - startedAt > 1000);
    await using grandchild = await rig.launch(setting, await child.save());
    // At ten a second this would take 30 s.
    await grandchild.sh(`timeout 25 ${read(300)}`);
    assert.equal(await grandchild.sh(NOTES), "one two n1 / one two n1");
  });

  test("another server adopts a VM that was left in the middle of a snapshot", async () => {
    const [first, child] = children;
    await first[Symbol.asyncDispose]();
    await child.sh(note("late"));
    await child.vm.stop();
    await child.vm.save(rig.newPath(), async () => {});
    child.release();

    const adopted = await vmm.adopt(rig.machines);
    assert.deepEqual(
      [...adopted].map(([name, { pid }]) => [name, pid]),
      [[basename(child.shape.directory), child.vm.pid]],
    );
    await child.takeBack([...adopted.values()][0]);
    await using copy = await rig.launch(setting, await child.save());
    assert.equal(await copy.sh(NOTES), "one two n2 late / one two n2 late");
  });

  test("the cgroup of a VM that died while no server watched is swept up", async () => {
    const [, child] = children;
    const cgroups = cgroupsOf(child.vm.pid);
    child.release();
    using handle = ProcessHandle.open(child.vm.pid);
    handle?.kill("SIGKILL");
    await handle?.exited;
    assert.ok(cgroups.every(existsSync));
    assert.deepEqual([...(await vmm.adopt(rig.machines))], []);
    assert.deepEqual(cgroups.filter(existsSync), []);
  });

  test("a state that is garbage fails in the jail, with the VMM's own words", async () => {
    const statePath = rig.newPath();
    await writeFile(statePath, Buffer.alloc(20_000, "garbage"));
    await assert.rejects(
      rig.launch(setting, { ...latest, statePath }),
      /Not a migration stream|refused PUT \/snapshot\/load/,
    );
  });
}
