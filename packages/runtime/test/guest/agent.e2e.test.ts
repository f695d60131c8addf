// The real agent in a real VM, whose image has only BusyBox: no bash, no users and no /tmp.
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { join } from "node:path";
import { buffer as collect } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { afterAll, beforeAll, describe, expect, test, vi } from "vitest";
import { Batch, structure } from "../../src/guest/batch.ts";
import { Channel } from "../../src/guest/channel.ts";
import { encodeFrame, encodeHello } from "../../src/guest/framing.ts";
import type { FileChange, Guest, ProcessReader } from "../../src/guest/index.ts";
import { buildInitramfs } from "../../src/guest/initramfs.ts";
import { O, SYS } from "../../src/guest/linux.ts";
import { BACKLOG_MAX, FRAME } from "../../src/guest/protocol.ts";
import { type BareVm, startBareVm } from "./bare-vm.ts";

const ROOT = { owner: { uid: 0, gid: 0 } };
const PROFILE = "PATH=/bin\nexport PATH\n";
const defaults = { env: { PATH: "/opt/tools:/bin", FROM: "image" }, workingDir: "/srv/app" };

let vm: BareVm;
let guest: Guest;

beforeAll(async () => {
  vm = await startBareVm({ "etc/profile": PROFILE, "run/service/.keep": "" });
  guest = await vm.connect({ defaults });
  await guest.prepareTemplate();
});
afterAll(() => vm?.[Symbol.asyncDispose]());

const coded = (code: string): unknown => expect.objectContaining({ code });
const md5 = (bytes: Uint8Array): string => createHash("md5").update(bytes).digest("hex");
const eventually = (check: () => Promise<void>): Promise<void> => vi.waitFor(check, { timeout: 60_000, interval: 50 });
const spawn = (script: string, options = {}): Promise<ProcessReader> =>
  guest.processes.spawn(["sh", "-c", script], options);

/** How many the agent has open, but for those of this listing. */
async function descriptors(): Promise<number> {
  const entries = await guest.files.list("/proc/1/fd", 1);
  return entries.filter(({ link }) => link?.text && link.text !== "/proc/1/fd").length;
}

async function sh(script: string, options = {}): Promise<string> {
  const { exitCode, stdout, stderr } = await guest.run(["sh", "-c", script], options);
  expect({ exitCode, stderr }).toEqual({ exitCode: 0, stderr: "" });
  return stdout.trim();
}

async function finish(reader: ProcessReader): Promise<{ text: string; exit: unknown }> {
  const events = await Array.fromAsync(reader);
  return { text: events.map((event) => (event.type === "exit" ? "" : event.data)).join(""), exit: events.at(-1) };
}

async function read(path: string, start?: number, end?: number): Promise<Buffer> {
  await using file = await guest.files.open(path);
  return await collect(file.read(start, end));
}

async function reconnect(hostname?: string, reseed = true): Promise<void> {
  guest.close();
  guest = await vm.connect({ defaults, hostname, reseed });
}

test("the initramfs is the same each time", async () => {
  const kernel = join(process.env.VARVE_CACHE_DIR ?? ".varve", "kernel");
  expect(md5(await buildInitramfs(kernel))).toBe(md5(await buildInitramfs(kernel)));
});

describe("the machine", () => {
  test("has what programs expect", async () => {
    const types = (await sh("cut -d ' ' -f 2,3 /proc/mounts")).split("\n");
    const expected = ["/ ext4", "/proc proc", "/sys sysfs", "/dev devtmpfs", "/dev/pts devpts", "/dev/shm tmpfs"];
    expect(types).toEqual(expect.arrayContaining([...expected, "/run tmpfs", "/sys/fs/cgroup cgroup2"]));
    expect(await sh("stat -c %a /tmp; ls /run; cat /sys/class/net/lo/flags")).toBe("1777\nlock\nservice\n0x9");
  });

  test("gives the image's variables and directory to a login shell", async () => {
    const { stdout } = await guest.run(["sh", "-l", "-c", 'echo "$PATH $FROM $PWD $HOME $(id -u)"']);
    expect(stdout).toBe("/opt/tools:/bin image /srv/app /root 0\n");
    const profile = await read("/etc/profile");
    await guest.prepareTemplate();
    expect(await read("/etc/profile")).toEqual(profile);
  });

  test("takes each new host's name and time before its first command", async () => {
    await sh("date -s 2001-01-01; echo '10.1.2.3 mine' >> /etc/hosts");
    await reconnect("second");
    const [name, seconds] = (await sh("hostname; date +%s")).split("\n");
    expect(name).toBe("second");
    expect(Math.abs(Number(seconds) - Date.now() / 1000)).toBeLessThan(30);
    expect(await sh("grep -v localhost /etc/hosts | cut -f 1,2")).toBe("127.0.1.1\tsecond\n10.1.2.3 mine");
  });

  test("holds writes while its disk is frozen, and is thawed by the next host", async () => {
    await guest.freezeDisk();
    const { pid } = await spawn("echo done > /frozen");
    await setTimeout(300);
    await expect(guest.files.stat("/frozen")).rejects.toEqual(coded("ENOENT"));
    await reconnect(undefined, false);
    expect((await finish(await guest.processes.attach(pid))).exit).toMatchObject({ exitCode: 0 });
  });

  test("replaces a resolv.conf that is a link", async () => {
    await sh("ln -sf ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf");
    await guest.prepareTemplate();
    expect(await sh("test ! -L /etc/resolv.conf && head -n1 /etc/resolv.conf")).toBe("nameserver 192.0.0.1");
  });

  test("grows its file system", async () => {
    const before = (await guest.metrics()).diskTotalBytes;
    await guest.growDisk(2 * 2 ** 30);
    expect((await guest.metrics()).diskTotalBytes).toBeGreaterThan(1.8 * before);
  });

  test("waits out a stopped VM", async () => {
    vm.signal("SIGSTOP");
    const result = sh("echo back");
    await setTimeout(500);
    vm.signal("SIGCONT");
    expect(await result).toBe("back");
  });

  test("outlives a process that takes all its memory", async () => {
    // Any more, and the kernel would refuse it outright.
    const bytes = (await guest.metrics()).memoryTotalBytes - 2 ** 20;
    expect((await guest.run(["dd", "if=/dev/zero", "of=/dev/null", `bs=${bytes}`, "count=1"])).exitCode).toBe(137);
    expect(await sh("echo alive")).toBe("alive");
  });

  test("reaps orphans", async () => {
    const pid = await sh("sleep 0.1 > /dev/null 2>&1 & echo $!");
    await eventually(() => expect(guest.files.stat(`/proc/${pid}`)).rejects.toEqual(coded("ENOENT")));
  });
});

describe("a process", () => {
  test("starts with nothing of the agent's", async () => {
    expect(await sh("ls /proc/$$/fd; true")).toBe("0\n1\n2");
    const { stdout } = await guest.run(["cat", "/proc/self/status", "/proc/self/stat"]);
    expect(stdout).toMatch(/SigBlk:\t0{16}\nSigIgn:\t0{16}/);
    expect(stdout.trim().split("\n").at(-1)?.split(" ")[18]).toBe("0");
  });

  test("sees an account that was added or changed a moment ago", async () => {
    await expect(guest.run(["id"], { user: "ann" })).rejects.toEqual(coded("UNKNOWN_USER"));
    await sh("echo ann:x:70:71::/nowhere:/bin/sh > /etc/passwd");
    expect(await sh("id -G; echo $HOME > /dev/stdout", { user: "ann" })).toBe("71\n/nowhere");
    await sh("echo team:x:72:ann > /etc/group");
    expect(await sh("id -G", { user: "ann" })).toBe("71 72");
  });

  test.each([
    [["nothing"], {}, "ENOENT"],
    [["/etc/profile"], {}, "EACCES"],
    [["true"], { cwd: "/nowhere" }, "BAD_DIRECTORY"],
    [["echo", "a\0b"], {}, "BAD_ARGUMENT"],
    [["echo", "a".repeat(200_000)], {}, "E2BIG"],
    [["echo", "a".repeat(5 << 20)], {}, "BAD_ARGUMENT"],
  ])("that cannot start says why (%#)", async (argv, options, code) => {
    const before = await descriptors();
    await expect(guest.run(argv, options)).rejects.toEqual(coded(code));
    expect(await descriptors()).toBe(before);
  });

  test("takes input faster than it reads, in order", async () => {
    const chunks = [randomBytes(700_000), randomBytes(3), randomBytes(100_000)];
    const reader = await spawn("sleep 0.2; md5sum", { stdin: true });
    const writes = chunks.map((chunk) => guest.processes.write(reader.pid, chunk));
    await Promise.all([...writes, guest.processes.closeInput(reader.pid)]);
    expect((await finish(reader)).text).toContain(md5(Buffer.concat(chunks)));
  });

  test("that ends without reading fails the write that waits for it", async () => {
    using reader = await spawn("sleep 0.2", { stdin: true });
    await expect(guest.processes.write(reader.pid, Buffer.alloc(2 << 20))).rejects.toEqual(coded("EPIPE"));
  });

  test("on a terminal that ends without reading fails it too", async () => {
    const reader = await spawn("stty raw -echo; echo ready; sleep 0.5", { terminal: { columns: 80, rows: 24 } });
    expect((await reader[Symbol.asyncIterator]().next()).value.type).toBe("terminal");
    await expect(guest.processes.write(reader.pid, Buffer.alloc(2 << 20))).rejects.toEqual(coded("EPIPE"));
    reader[Symbol.dispose]();
  });

  test("is held back by a slow reader, which holds back nothing else", async () => {
    const reader = await spawn("dd if=/dev/zero bs=64k count=64 2> /dev/null; touch /tmp/flooded");
    await setTimeout(1000);
    await expect(guest.files.stat("/tmp/flooded")).rejects.toEqual(coded("ENOENT"));
    expect((await finish(reader)).text).toHaveLength(4 << 20);
  });

  test("gives each of its readers everything", async () => {
    const first = await spawn("read line; echo $line; exit 5", { stdin: true });
    const second = await guest.processes.attach(first.pid);
    await guest.processes.write(first.pid, Buffer.from("both\n"));
    const outcome = { text: "both\n", exit: { type: "exit", exitCode: 5, timedOut: false } };
    expect(await Promise.all([finish(first), finish(second)])).toEqual([outcome, outcome]);
    expect(await finish(await guest.processes.attach(first.pid))).toEqual({ ...outcome, text: "" });
  });

  test("ends when its children close its output, or at a signal", async () => {
    expect(await sh("(sleep 0.2; echo late) & echo early")).toBe("early\nlate");
    const reader = await spawn("sleep 100 & echo held; wait");
    await guest.processes.signal(reader.pid, 9);
    expect((await finish(reader)).exit).toMatchObject({ signal: 9, exitCode: 137 });
    await expect(guest.processes.attach(0)).rejects.toEqual(coded("ESRCH"));
    await expect(guest.processes.signal(1, 9)).rejects.toEqual(coded("ESRCH"));
  });

  test("runs beside many others", async () => {
    const numbers = Array.from({ length: 40 }, (_, index) => `${index}`);
    const results = await Promise.all(numbers.map((number) => guest.run(["/bin/echo", number])));
    expect(results.map(({ stdout }) => stdout.trim())).toEqual(numbers);
  });
});

describe("a new host", () => {
  test("gets what the last one had not read, and the exit", async () => {
    const reader = await spawn("echo one; read x; echo two; read x; echo three; exit 4", {
      stdin: true,
      label: "mine",
    });
    const events = reader[Symbol.asyncIterator]();
    await events.next();
    await guest.processes.write(reader.pid, Buffer.from("\n"));
    expect(`${(await events.next()).value.data}`).toBe("two\n");
    await reconnect();
    await expect(events.next()).rejects.toEqual(coded("GUEST_CLOSED"));
    expect(await guest.processes.list()).toContainEqual({ pid: reader.pid, label: "mine" });
    await guest.processes.write(reader.pid, Buffer.from("\n"));
    await eventually(async () => expect(await guest.processes.label(reader.pid)).toBeUndefined());
    expect(await finish(await guest.processes.attach(reader.pid))).toMatchObject({
      text: "two\nthree\n",
      exit: { exitCode: 4 },
    });
  });

  test("finds that no host was needed to finish, and that the newest output was kept", async () => {
    const { pid } = await spawn("dd if=/dev/zero bs=64k count=64 2> /dev/null; echo last; date +%s > /tmp/ended");
    const timed = await spawn("sleep 100", { timeoutMs: 500 });
    guest.close();
    await setTimeout(6000);
    const reconnectedAt = Math.floor(Date.now() / 1000);
    await reconnect();
    const { text } = await finish(await guest.processes.attach(pid));
    expect(text.endsWith("\0last\n") && text.length > 0.9 * BACKLOG_MAX && text.length < 1.1 * BACKLOG_MAX).toBe(true);
    expect(Number(await read("/tmp/ended"))).toBeLessThan(reconnectedAt);
    expect((await finish(await guest.processes.attach(timed.pid))).exit).toMatchObject({ signal: 9, timedOut: true });
  });

  test.each([0, 1, 9, 16, 100, 30_000, -200, -20, -5, -4, -1])(
    "is heard after a frame that was cut at %i",
    async (cut) => {
      guest.close();
      const nonce = randomBytes(16);
      const socket = await vm.socket();
      socket.write(encodeHello(nonce, new Batch().encode()));
      for (let heard = Buffer.alloc(0); !heard.includes(nonce); )
        heard = Buffer.concat([heard, ...(await once(socket, "data"))]);
      const batch = new Batch();
      const fd = batch.call(SYS.open, ["/tmp/torn", O.CREAT | O.WRONLY, 0o644], { opens: "for-batch" });
      batch.call(SYS.write, [fd, Buffer.alloc(50_000, 1), 50_000]);
      await once(
        socket.end(
          Buffer.concat(encodeFrame(nonce, { type: FRAME.batch, id: 1, detail: 0 }, batch.encode())).subarray(0, cut),
        ),
        "finish",
      );
      await setTimeout(50);
      socket.destroy();
      guest = await vm.connect({ defaults });
      // Cut inside its tag, the frame is whole and may be run. It must never run with a hello for its data.
      const written = await read("/tmp/torn").catch(() => undefined);
      if (written) expect(written).toEqual(Buffer.alloc(50_000, 1));
    },
  );

  test("is heard after half a hello, and in the middle of a flood", async () => {
    const { pid } = await spawn("cat /dev/zero");
    guest.close();
    const halfHello = encodeHello(randomBytes(16), new Batch().encode()).subarray(0, -3);
    await once((await vm.socket()).end(halfHello).resume(), "close");
    for (let round = 0; round < 5; round++) {
      await reconnect();
      await (await guest.processes.attach(pid))[Symbol.asyncIterator]().next();
    }
    await guest.processes.signal(pid, 9);
  });

  test("cannot be forged by the bytes of a file", async () => {
    const hellos = Buffer.concat(Array(3000).fill(encodeHello(randomBytes(16), new Batch().encode())));
    await guest.files.write("/tmp/hellos", [hellos], ROOT);
    expect(await read("/tmp/hellos")).toEqual(hellos);
  });

  test("finds nothing left open by the last", async () => {
    await reconnect();
    const before = await descriptors();
    await guest.files.open("/bin/busybox");
    await guest.files.watch("/tmp");
    expect(await descriptors()).toBe(before + 3);
    await reconnect();
    await eventually(async () => expect(await descriptors()).toBe(before));
  });

  test("can make system calls that this release never makes, and is told of agent calls that are too new", async () => {
    guest.close();
    const channel = new Channel(await vm.socket());
    await channel.greet(new Batch());
    const batch = new Batch();
    const [SIOCGIFMTU, request] = [0x8921, Buffer.from("lo".padEnd(40, "\0"))];
    const ioctl = batch.call(SYS.ioctl, [
      batch.call(SYS.socket, [2, 2, 0], { opens: "for-batch" }),
      SIOCGIFMTU,
      structure(request),
    ]);
    const unknown = batch.call(0x8fff, []);
    const results = await channel.attempt(batch);
    channel.close("The test is over.");
    await reconnect();
    expect(results.output(ioctl).readUInt32LE(16)).toBe(65536);
    expect(() => results.value(unknown)).toThrow(coded("ENOSYS"));
  });
});

describe("a file", () => {
  test.each([0, 1, 128 << 10, 512 << 10, (3 << 20) + 1])("of %i bytes is written, replaced and read", async (size) => {
    const path = `/tmp/sizes/${size}/file`;
    await guest.files.write(path, [randomBytes(size + 1)], { owner: { uid: 5, gid: 6 } });
    expect(await sh(`stat -c '%u %g %a' /tmp /tmp/sizes/${size} ${path}`)).toBe("0 0 1777\n5 6 755\n5 6 644");
    await sh(`chmod 750 ${path}; ln ${path} ${path}.link`);
    const content = randomBytes(size);
    await guest.files.write(path, [content.subarray(0, 7), content.subarray(7)], ROOT);
    expect(md5(await read(`${path}.link`))).toBe(md5(content));
    expect(md5(await read(path, size >> 2, size >> 1))).toBe(md5(content.subarray(size >> 2, size >> 1)));
    expect((await guest.files.stat(path)).mode).toBe(0o100750);
  });

  test.each([300_000, 2 << 20])("survives %i new bytes that break off or do not fit", async (size) => {
    const directory = `/tmp/small-${size}`;
    await sh(`mkdir ${directory}; mount -t tmpfs -o size=256k none ${directory}; echo old > ${directory}/kept`);
    await expect(guest.files.write(`${directory}/kept`, [Buffer.alloc(size)], ROOT)).rejects.toEqual(coded("ENOSPC"));
    await sh(`mount -o remount,size=8m ${directory}`);
    function* broken(): Generator<Buffer> {
      yield Buffer.alloc(size);
      throw new Error("cut");
    }
    await expect(guest.files.write(`${directory}/kept`, broken(), ROOT)).rejects.toThrow("cut");
    expect(await sh(`ls -A ${directory}; cat ${directory}/kept; umount ${directory}`)).toBe("kept\nold");
  });

  test("that is not ordinary never hangs a request", async () => {
    await sh("mkfifo /tmp/fifo");
    await expect(read("/tmp/fifo")).rejects.toEqual(coded("ESPIPE"));
    await expect(read("/dev/zero")).rejects.toEqual(coded("BAD_ARGUMENT"));
    await expect(guest.files.write("/tmp/fifo", [], ROOT)).rejects.toEqual(coded("BAD_ARGUMENT"));
    await expect(guest.files.write("/tmp", [Buffer.alloc(1 << 20)], ROOT)).rejects.toEqual(coded("EISDIR"));
    await guest.files.write("/proc/sys/kernel/domainname", [Buffer.from("set")], ROOT);
    expect(`${await read("/proc/sys/kernel/domainname")}`).toBe("set\n");
    expect(await read("/proc/crypto")).toEqual(Buffer.from((await guest.run(["cat", "/proc/crypto"])).stdout));
  });

  test("tree is listed in order, and removed without following links", async () => {
    await sh(`mkdir -p /tmp/tree/b/c /tmp/tree/many /tmp/outside; cd /tmp/tree; touch /tmp/outside/safe $(printf 'b/\\377');
      ln -s ../outside a; ln -s gone z; cd many; seq 1200 | xargs touch`);
    const entries = await guest.files.list("/tmp/tree", 2);
    expect(entries).toHaveLength(1206);
    expect(entries.slice(0, 5).map(({ name }) => name)).toEqual(["a", "b", "c", "\ufffd", "many"]);
    expect(entries[0].link).toMatchObject({
      text: "../outside",
      target: "/tmp/outside",
      status: { kind: "directory" },
    });
    expect(entries.at(-1)?.link).toEqual({ text: "gone", target: "/tmp/tree/gone" });
    await guest.files.remove("/tmp/tree");
    expect(await sh("ls /tmp/outside; test ! -e /tmp/tree")).toBe("safe");
  });
});

test("a watch follows directories as they come, move and go", async () => {
  await sh("mkdir -p /tmp/watched/old/deep");
  using watch = await guest.files.watch("/tmp/watched", { recursive: true });
  const seen: FileChange[] = [];
  const ended = Array.fromAsync(watch, (change) => seen.push(change));
  const expectChange = async (script: string, type: string, name: string): Promise<void> => {
    await sh(`cd /tmp/watched; ${script}`);
    await eventually(async () => expect(seen).toContainEqual({ type, name }));
  };
  await expectChange("echo > old/deep/a", "write", "old/deep/a");
  await expectChange("mkdir -p x/y/z; touch x/y/z/b", "create", "x/y/z/b");
  await expectChange("mv old new; touch after", "create", "after");
  await expectChange("chmod 600 new/deep/a", "chmod", "new/deep/a");
  await expectChange("mv new ../left; rm ../left/deep/a after", "remove", "after");
  expect(seen.filter(({ type }) => type === "remove")).toHaveLength(1);
  await sh("rm -r /tmp/watched");
  await ended;
});

test("TCP streams echo, half-close and stall each on its own", async () => {
  await expect(guest.connectTcp(7000)).rejects.toEqual(coded("ECONNREFUSED"));
  using server = await guest.processes.spawn(["nc", "-ll", "-p", "7000", "-e", "cat"]);
  const stalled = await vi.waitFor(() => guest.connectTcp(7000), { timeout: 60_000 });
  stalled.write(Buffer.alloc(32 << 20));
  const content = randomBytes(2 << 20);
  expect(md5(await collect((await guest.connectTcp(7000)).end(content)))).toBe(md5(content));
  expect(stalled.writableLength).toBe(32 << 20);
  expect(stalled.readableLength).toBeLessThanOrEqual(256 << 10);
  stalled.destroy();
  await guest.processes.signal(server.pid, 9);
});
