// The network's parts on a host of their own, with no VM.
import { createSocket } from "node:dgram";
import { closeSync, openSync } from "node:fs";
import { mkdtempDisposable, readdir, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import type { NetworkNamespace } from "@varve/native";
import packets from "dns-packet";
import { pino } from "pino";
import { afterEach, beforeEach, expect, test } from "vitest";
import { GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS } from "../packages/runtime/src/network/addresses.ts";
import { DnsListener } from "../packages/runtime/src/network/dns/listener.ts";
import { encodeReply, framed } from "../packages/runtime/src/network/dns/messages.ts";
import { Filter, loadFilter } from "../packages/runtime/src/network/filter.ts";
import { createGuestNamespace } from "../packages/runtime/src/network/namespace.ts";
import { Network } from "../packages/runtime/src/network/network.ts";
import { RESOLVED_MAX } from "../packages/runtime/src/network/policy.ts";
import { rangesIn, toNumber } from "../packages/runtime/src/network/ranges.ts";
import { GUEST_MAC, TAP_NAME } from "../packages/runtime/src/vmm/vmm.ts";
import { eventually } from "./support/guests.ts";
import { mountsUnder } from "./support/leftovers.ts";
import { connectIn, entering, OUTSIDE, shell, TestNetwork } from "./support/network.ts";
import { output } from "./support/run.ts";

const MODULE = join(import.meta.dirname, "../packages/runtime/src/network/network.ts");
const HOST_STATE = "ip -4 -o address; ip route; nft list ruleset; cat /proc/sys/net/ipv4/ip_forward";

let resources: AsyncDisposableStack;
let directory: string;

beforeEach(async () => {
  resources = new AsyncDisposableStack();
  directory = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-links-"))).path;
});
afterEach(() => resources.disposeAsync());

/** Runs `body` in a process on the test's host, where `open(name, settings)` opens a network. Gives its output. */
function onHost({ host }: TestNetwork, body: string): Promise<string> {
  const script = `import { Network } from ${JSON.stringify(MODULE)};
    const logger = { info() {}, warn: console.log };
    const open = (name, settings) =>
      Network.open({ directory: ${JSON.stringify(directory)} + "/" + name, logger, mode: "nat", ...settings });
    const explain = (error) => console.log(error.code, error.message);
    ${body}`;
  const [program, ...args] = entering(host);
  return output(program, [...args, process.execPath, "--input-type=module"], { input: script });
}

test("a range that clashes with a route or with another server is refused at start, with one that is free", async () => {
  await using network = await TestNetwork.start();
  const before = await shell(network.host, HOST_STATE);
  const printed = await onHost(
    network,
    `await open("a", { range: "10.8.0.0/14" }).catch(explain);
    await using first = await open("a");
    await open("b", { range: "10.213.8.0/24" }).catch(explain);
    await using second = await open("b", { range: "10.214.0.0/24" });`,
  );
  expect(printed.split("\n")).toEqual([
    expect.stringMatching(
      /^HOST_UNFIT .* route to 10\.9\.0\.\d+\/\d+ on eth0\. .*--network-range, such as 10\.4\.0\.0\/14/,
    ),
    expect.stringMatching(/^HOST_UNFIT .*10\.213\.0\.0\/16, which another Varve server holds/),
  ]);
  expect(await shell(network.host, HOST_STATE)).toBe(before);
});

test("a full range refuses the next link, and takes a freed address back", async () => {
  await using network = await TestNetwork.start();
  const printed = await onHost(
    network,
    `await using network = await open("a", { range: "10.1.0.0/28" });
    await using links = new AsyncDisposableStack();
    const taken = await Promise.all([..."12345678"].map(async (id) => links.use(await network.take(id))));
    await network.take("9").catch(explain);
    await taken[3][Symbol.asyncDispose]();
    console.log(new Set(taken.map((link) => link.address)).size, links.use(await network.take("9")).address === taken[3].address);`,
  );
  expect(printed).toMatch(/^NODE_FULL .*larger --network-range\.\n8 true$/);
});

test("the host forgets the flows of a link that is removed, and no others", async () => {
  await using network = await TestNetwork.start();
  const printed = await onHost(
    network,
    `const { execFileSync } = await import("node:child_process");
    await using network = await open("a");
    await using ended = await network.take("ended");
    await using kept = await network.take("kept");
    for (const [link, flows] of [[ended, 150], [kept, 3]]) {
      const script = "for port in {1.." + flows + "}; do echo >/dev/udp/${OUTSIDE.public}/$((1000 + port)); done";
      execFileSync("nsenter", ["--net=" + link.namespacePath, "bash", "-c", script]);
    }
    const count = () => execFileSync("cat", ["/proc/sys/net/netfilter/nf_conntrack_count"], { stdio: "inherit" });
    count();
    await ended[Symbol.asyncDispose]();
    count();`,
  );
  expect(printed).toBe("153\n3");
});

test("forwarding that was turned off is reported once, and a new address of the host is found", async () => {
  await using network = await TestNetwork.start();
  const printed = await onHost(
    network,
    `const { HostNetwork } = await import(${JSON.stringify(join(MODULE, "../host-network.ts"))});
    const { Perimeter } = await import(${JSON.stringify(join(MODULE, "../settings.ts"))});
    const { execSync } = await import("node:child_process");
    const [host, perimeter] = [new HostNetwork(${JSON.stringify(directory)}, logger), new Perimeter({})];
    await host.setUp(perimeter);
    await host.review(perimeter);
    execSync("echo 0 >/proc/sys/net/ipv4/ip_forward; ip address add 203.0.113.2 dev eth0");
    console.log((await host.addresses()).some(({ first }) => first === ${toNumber("203.0.113.2")}));
    await host.review(perimeter);
    await host.review(perimeter);`,
  );
  expect(printed).toMatch(/^true\n.*Run: sysctl net\.ipv4\.ip_forward=1$/);
});

test("a firewall that forwards nothing is named with the mend, and the host does not become a router", async () => {
  await using network = await TestNetwork.start();
  await shell(
    network.host,
    "nft 'table inet own { chain passing { type filter hook forward priority 0; policy drop; }; }'",
  );
  const printed = await onHost(
    network,
    `await using _network = await open("a");
    (await import("node:child_process")).execSync("nft list ruleset", { stdio: "inherit" });`,
  );
  expect(printed).toContain("run: nft add rule inet own passing ip saddr 10.213.0.0/16 accept");
  expect(printed).toContain('iif { "lo", "eth0" } oif { "lo", "eth0" } drop');
});

test("with the network off a link is only a tap, and what a crash or a reboot left is removed", async () => {
  const options = { directory, logger: pino({ enabled: false }) };
  {
    await using network = await Network.open(options);
    await network.take("kept");
  }
  await createGuestNamespace(join(directory, "a".repeat(20)));
  await writeFile(join(directory, "b".repeat(20)), "");
  await writeFile(join(directory, `${"b".repeat(20)}.json`), JSON.stringify({ version: 1, machineId: "rebooted" }));
  {
    await using network = await Network.open(options);
    expect([...network.adopt().keys()]).toEqual(["kept"]);
    await using link = network.adopt().get("kept");
    const routes = await output("nsenter", [`--net=${link?.namespacePath}`, "ip", "route"]);
    expect([link?.address, routes]).toEqual([undefined, expect.stringMatching(/^192\.0\.0\.0\/30 dev tap0 .*$/)]);
  }
  expect([...(await readdir(directory)), ...mountsUnder(directory)]).toEqual([]);
});

async function guestNamespace() {
  const namespace = resources.adopt(await createGuestNamespace(join(directory, "guest")), (made) => made.remove());
  await shell(namespace, "ip link set lo up");
  return namespace;
}

/** Runs Python that stands in for a guest: `send(ethertype, payload)` writes a frame to the namespace's tap. */
function asGuest(namespace: NetworkNamespace, body: string): Promise<string> {
  const script = `import fcntl, os, select, struct
from socket import inet_aton as ip
tap = os.open("/dev/net/tun", os.O_RDWR)
TUNSETIFF, PLAIN_TAP = 0x400454CA, 0x1002
fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"${TAP_NAME}", PLAIN_TAP))
gateway, own = (bytes.fromhex(mac.replace(":", "")) for mac in ("${GATEWAY_MAC}", "${GUEST_MAC}"))
def send(ethertype, payload): os.write(tap, gateway + own + struct.pack("!H", ethertype) + payload)
${body}`;
  const [program, ...args] = entering(namespace);
  return output(program, [...args, "python3", "-Sc", script]);
}

test("a guest's ARP requests add nothing to the table of neighbours, which the host shares", async () => {
  const printed = await asGuest(
    await guestNamespace(),
    // A tap sends nothing for a moment after it is opened.
    `while not select.select([tap], [], [], 0.02)[0]:
    for sender in "${OUTSIDE.public}", "${OUTSIDE.private}", "${GUEST_ADDRESS}":
        send(0x806, struct.pack("!HHBBH", 1, 0x800, 6, 4, 1) + own + ip(sender) + bytes(6) + ip("${GATEWAY_ADDRESS}"))
os.system("ip neighbour")`,
  );
  expect(printed.trim()).toBe(`${GUEST_ADDRESS} dev ${TAP_NAME} lladdr ${GUEST_MAC} PERMANENT`);
});

test("flows are limited by their number, and not by the packets of one that gets no answer", async () => {
  const namespace = await guestNamespace();
  await loadFilter(namespace, toNumber("10.1.0.0"), true);
  await using filter = new Filter(namespace);
  filter.replace({ reachable: rangesIn([OUTSIDE.public]), resolvers: new Set(), resolved: new Set() });
  // Both ends of the uplink are in the namespace, and the far one discards what it gets.
  await shell(
    namespace,
    `ip link add veth0 type veth peer far; ip link set far up; ip link set veth0 up
    ip route add ${OUTSIDE.public} dev veth0; ip neighbour add ${OUTSIDE.public} dev veth0 lladdr 06:00:00:00:00:09`,
  );
  const printed = await asGuest(
    namespace,
    `header = struct.pack("!HHIBBH", 0x4500, 28, 0, 64, 17, 0) + ip("${GUEST_ADDRESS}") + ip("${OUTSIDE.public}")
header = header[:10] + struct.pack("!H", -sum(struct.unpack("!10H", header)) % 0xFFFF) + header[12:]
def passed(): return int(next(line for line in open("/proc/net/dev") if "veth0:" in line).split()[10])
for ports in [1] * 10000, range(2, 10002):
    before = passed()
    for port in ports: send(0x800, header + struct.pack("!4H", port, 9, 8, 0))
    print(passed() - before)`,
  );
  const [ofOneFlow, ofNewFlows] = printed.split("\n").map(Number);
  expect(ofOneFlow).toBe(10_000);
  expect(ofNewFlows).toBeGreaterThanOrEqual(4999);
  expect(ofNewFlows).toBeLessThanOrEqual(8192);
});

test("the largest policy fits in one transaction, and replaces the one before", async () => {
  const namespace = await guestNamespace();
  await loadFilter(namespace, toNumber("10.1.0.0"), true);
  await using filter = new Filter(namespace);
  const addresses = (count: number): number[] => Array.from({ length: count }, (_, index) => 2 ** 24 + 4 * index);
  const count = async (kind: "set" | "map", name: string): Promise<number> =>
    (await namespace.nftables(`list ${kind} inet varve ${name}`, 2 ** 20)).match(/\b1\.0\.\d+\.\d+/g)?.length ?? 0;
  // Each entry of a policy and of the operator's lists, and each address of the host, can add a range.
  const reachable = addresses(4000).map((first) => ({ first, last: first + 1 }));
  filter.replace({ reachable, resolvers: new Set(), resolved: new Set(addresses(RESOLVED_MAX)) });
  expect([await count("set", "reachable"), await count("map", "resolved")]).toEqual([4000, RESOLVED_MAX]);
  filter.setResolved(new Set(addresses(RESOLVED_MAX + 1).slice(-2)));
  expect(await count("map", "resolved")).toBe(2);
  filter.replace({ reachable: reachable.slice(0, 1), resolvers: new Set(), resolved: new Set() });
  expect([await count("set", "reachable"), await count("map", "resolved")]).toEqual([1, 0]);
});

test("rules load in a process that has more descriptors than select() takes", async () => {
  const namespace = await guestNamespace();
  for (let count = 0; count < 1100; count++) resources.adopt(openSync("/dev/null", "r"), closeSync);
  await loadFilter(namespace, toNumber("10.1.0.0"), true);
  expect(await namespace.nftables("list tables")).toBe("table inet varve\n");
  await expect(namespace.nftables("list table inet none")).rejects.toMatchObject({ code: "NFT_REFUSED" });
});

const QUERY = packets.encode({ questions: [{ name: "a.test", type: "A" }] });

test("a guest's flood of queries is cut off, and so are those that it leaves waiting", async () => {
  const namespace = await guestNamespace();
  let [asked, holds] = [0, false];
  using _listener = new DnsListener(namespace, (query) => {
    asked++;
    return holds ? new Promise(() => {}) : Promise.resolve(encodeReply(query, 0));
  });
  const flood = connectIn(namespace, GATEWAY_ADDRESS, 53);
  const startedAt = performance.now();
  await buffer(flood.end(Buffer.concat(Array(20_000).fill(framed(QUERY))))).catch(() => {});
  expect(asked).toBeGreaterThanOrEqual(1000);
  expect(asked).toBeLessThanOrEqual(1000 + 0.2 * (performance.now() - startedAt));

  [asked, holds] = [0, true];
  await using guest = createSocket("udp4").bind({ fd: namespace.listen("udp", GATEWAY_ADDRESS, 0) });
  const send = (): void => {
    for (let sent = 0; sent < 50; sent++) guest.send(QUERY, 53, GATEWAY_ADDRESS);
  };
  await eventually(() => {
    send();
    expect(asked).toBeGreaterThanOrEqual(128);
  });
  const last = connectIn(namespace, GATEWAY_ADDRESS, 53);
  expect(await buffer(last.end(framed(QUERY)))).toHaveLength(0);
  expect(asked).toBe(128);
});
