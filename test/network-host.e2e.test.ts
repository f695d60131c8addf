// The network's parts on a host of their own, with no VM.
import { createSocket } from "node:dgram";
import { closeSync, openSync } from "node:fs";
import { mkdtempDisposable, readdir, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import packets from "dns-packet";
import { pino } from "pino";
import { afterEach, beforeEach, expect, test } from "vitest";
import { GATEWAY_ADDRESS } from "../packages/runtime/src/network/addresses.ts";
import { DnsListener } from "../packages/runtime/src/network/dns/listener.ts";
import { encodeReply, framed } from "../packages/runtime/src/network/dns/messages.ts";
import { Filter, loadFilter } from "../packages/runtime/src/network/filter.ts";
import { createGuestNamespace } from "../packages/runtime/src/network/namespace.ts";
import { Network } from "../packages/runtime/src/network/network.ts";
import { RESOLVED_MAX } from "../packages/runtime/src/network/policy.ts";
import { toNumber } from "../packages/runtime/src/network/ranges.ts";
import { eventually } from "./support/guests.ts";
import { mountsUnder } from "./support/leftovers.ts";
import { connectIn, entering, shell, TestNetwork } from "./support/network.ts";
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
