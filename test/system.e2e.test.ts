// A guest is a whole Linux machine. Docker's test is in docker.slow.test.ts.
import { Sandbox, Template } from "e2b";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { forkOf, sh } from "./support/guests.ts";
import { TestServer } from "./support/server.ts";

let server: TestServer;

beforeAll(async () => {
  server = await TestServer.start();
});
afterAll(() => server?.[Symbol.asyncDispose]());

const asRoot = async (sandbox: Sandbox, script: string): Promise<string> =>
  (await sandbox.commands.run(`set -e; ${script}`, { user: "root", timeoutMs: 0 })).stdout.trim();

describe("with the agent as PID 1", () => {
  let sandbox: Sandbox;
  const loaded = async (): Promise<string[]> => (await sh(sandbox, "cut -d' ' -f1 /proc/modules")).split("\n");

  beforeAll(async () => {
    sandbox = await Sandbox.create({ ...server.sdk, timeoutMs: 3600_000 });
  });
  afterAll(() => sandbox?.kill());

  test("the image's modprobe finds the modules, on a disk that cannot be written", async () => {
    await asRoot(sandbox, "modprobe dummy");
    expect(await loaded()).toContain("dummy");
    await expect(asRoot(sandbox, "touch /lib/modules/$(uname -r)/new")).rejects.toMatchObject({
      stderr: expect.stringContaining("Read-only file system"),
    });
  });

  test("the kernel loads modules when it needs them, with nothing from the image", async () => {
    const wanted = ["overlay", "bridge", "veth", "tun", "nf_tables", "loop"];
    expect((await loaded()).filter((name) => wanted.includes(name))).toEqual([]);
    // A netlink request for nftables' generation, since `base` has no nft.
    const askNftables =
      "import socket, struct; socket.socket(16, 3, 12).send(struct.pack('IHHIII', 20, 10 << 8 | 16, 1, 0, 0, 0))";
    const script = `rm -r /usr/bin/kmod /lib/modules
      cd /tmp; mkdir lower upper work merged; echo below >lower/file
      mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged; cat merged/file
      printf '%s\\n' 'link add br0 type bridge' 'link add v0 type veth peer name v1' 'link set v0 master br0' 'tuntap add dev tun0 mode tun' | ip -b -
      python -S -c "${askNftables}"; losetup --find; ls /sys/class/net/br0/brif`;
    expect(await asRoot(sandbox, script)).toBe("below\n/dev/loop0\nv0");
    expect(await loaded()).toEqual(expect.arrayContaining(wanted));
    expect(await asRoot(sandbox, "$(cat /proc/sys/kernel/modprobe) -q -- fs-nosuch || echo $?")).toBe("1");
  });

  test("any user can open FUSE's and tun's devices", async () => {
    expect(await sh(sandbox, "exec 3<>/dev/fuse 4<>/dev/net/tun && whoami")).toBe("user");
  });

  test("a cgroup limits its processes", async () => {
    const script = `cd /sys/fs/cgroup; echo +memory +pids +cpu >cgroup.subtree_control; mkdir small
      echo 16M >small/memory.max; sh -c 'echo $$ >small/cgroup.procs; exec dd if=/dev/zero of=/dev/null bs=64M count=1' || true
      grep -w oom_kill small/memory.events`;
    expect(await asRoot(sandbox, script)).toBe("oom_kill 1");
  });
});

test("a template's systemd runs its services, through a pause and a fork", { timeout: 600_000 }, async () => {
  const unit = "[Service]\\nExecStart=/bin/sleep infinity\\n[Install]\\nWantedBy=multi-user.target\\n";
  const template = Template()
    .fromTemplate("base")
    .runCmd(`printf '${unit}' >/etc/systemd/system/idle.service && systemctl enable idle && touch /tmp/kept`, {
      user: "root",
    })
    .setEnvs({ VARVE_INIT: "systemd" });
  await Template.build(template, "with-systemd", server.sdk);

  const sandbox = await Sandbox.create("with-systemd", { ...server.sdk, timeoutMs: 3600_000 });
  const state = "cat /proc/1/comm; systemctl is-system-running; ls /tmp/kept; hostname";
  expect(await sh(sandbox, state)).toBe(`systemd\nrunning\n/tmp/kept\n${sandbox.sandboxId}`);
  // The agent, which is the shell's parent, must be the last to go when memory runs out.
  expect(await sh(sandbox, "cat /proc/{$PPID,$$}/oom_score_adj")).toBe("-999\n0");
  const mainPid = "systemctl show --value --property MainPID idle";
  const pid = await sh(sandbox, mainPid);
  expect(await sh(sandbox, `cat /proc/${pid}/cgroup`)).toBe("0::/system.slice/idle.service");

  await sandbox.pause();
  await sandbox.connect({ timeoutMs: 3600_000 });
  const [child] = await forkOf(sandbox, 1);
  expect(await sh(child, mainPid)).toBe(pid);
  expect(await sh(child, `sudo systemctl stop idle; ${mainPid}`)).toBe("0");
  expect(await sh(sandbox, mainPid)).toBe(pid);
});
