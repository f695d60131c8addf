import { createSocket } from "node:dgram";
import { readdir } from "node:fs/promises";
import { createServer, type ServerResponse } from "node:http";
import { createServer as createTcpServer } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { ALL_TRAFFIC, Sandbox, type SandboxOpts } from "e2b";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { eventually, forkOf, sh } from "./support/guests.ts";
import { connectIn, entering, HOST, linkOf, OUTSIDE, shell, TestNetwork } from "./support/network.ts";
import { output, VARVE } from "./support/run.ts";
import type { TestServer } from "./support/server.ts";

const REFUSED = "Connection refused";
const UNKNOWN = "Name or service not known";
const OTHER_PORT = 8080;
const TENANTS_DNS = OUTSIDE.third;
const HOST_STATE = "ip -4 -o address; ip route; nft list ruleset; cat /proc/sys/net/ipv4/ip_forward";
/** Prints the body of the answer, or why there was none. */
const GET = `get() {
  answer=$( { exec 3<>"/dev/tcp/$1/$2" && printf 'GET /%s HTTP/1.0\\r\\n\\r\\n' "$3" >&3 && mapfile lines <&3 && echo "\${lines[-1]}"; } 2>&1 )
  answer=\${answer%%$'\\n'*}; echo "\${answer##*: }"
}`;

const resources = new AsyncDisposableStack();
let network: TestNetwork;
let server: TestServer;
let untouched: string;

beforeAll(async () => {
  network = resources.use(await TestNetwork.start());
  for (const namespace of [network.host, network.outside]) {
    network.serve(
      namespace,
      OTHER_PORT,
      createServer((_, response) => response.end("another port")),
    );
  }
  network.serveNames(TENANTS_DNS, () => [OUTSIDE.second]);
  // As Docker and ufw leave a host.
  await shell(network.host, "iptables-nft -P FORWARD DROP");
  untouched = await shell(network.host, HOST_STATE);
  const args = ["--host", "0.0.0.0", "--network-allow", "10.9.0.0/24:80"];
  server = resources.use(await network.startServer({ args }));
});
afterEach(() => server.killAll());
afterAll(() => resources.disposeAsync());

const create = (options: SandboxOpts = {}, template = "base"): Promise<Sandbox> =>
  Sandbox.create(template, { ...server.sdk, timeoutMs: 600_000, ...options });

const reached = (address: string): string => `${address} from ${HOST.public}`;

/** Each key is `HOST` or `HOST:PORT`. */
async function expectAnswers(sandbox: Sandbox, expected: Record<string, string>): Promise<void> {
  const targets = Object.keys(expected);
  const commands = targets.map((target) => `get ${target.includes(":") ? target.replace(":", " ") : `${target} 80`}`);
  const answers = (await sh(sandbox, [GET, ...commands].join("\n"))).split("\n");
  expect(Object.fromEntries(targets.map((target, index) => [target, answers[index]]))).toEqual(expected);
}

test("a guest reaches the internet and the operator's ranges, and whatever it allows itself, nothing else", async () => {
  const [sandbox, neighbour] = await Promise.all([create(), create()]);
  const [own, other] = await Promise.all([sandbox, neighbour].map((each) => linkOf(server, each)));
  const listen = `import socket; s = socket.create_server(("", ${OTHER_PORT})); print(flush=True)\nwhile True: s.accept()[0].sendall(b"neighbour")`;
  await sh(neighbour, `read -r < <(setsid python3 -Sc '${listen}' 2>/dev/null)`);
  expect(await text(connectIn(network.host, other.address, OTHER_PORT))).toBe("neighbour");
  const hostEnd = own.address.replace(/\d+$/, (last) => `${Number(last) - 1}`);
  const expected = {
    [OUTSIDE.public]: reached(OUTSIDE.public),
    "outside.test": reached(OUTSIDE.public),
    "missing.test": UNKNOWN,
    [OUTSIDE.private]: `${OUTSIDE.private} from ${HOST.private}`,
    [`${OUTSIDE.private}:${OTHER_PORT}`]: REFUSED,
    [`${HOST.public}:${OTHER_PORT}`]: REFUSED,
    [`${HOST.public}:${server.port}`]: REFUSED,
    [`${hostEnd}:${server.port}`]: REFUSED,
    [`192.0.0.1:${server.port}`]: REFUSED,
    [`${other.address}:${OTHER_PORT}`]: REFUSED,
  };
  await expectAnswers(sandbox, expected);
  await sandbox.updateNetwork({ allowOut: [ALL_TRAFFIC, "10.0.0.0/8", HOST.public, other.address, "::/0"] });
  await expectAnswers(sandbox, expected);

  // The host's table alone holds too, and knows addresses that the host gains later.
  await shell(network.host, "ip address add 203.0.113.2/24 dev eth0");
  await shell(own.namespace, "nft insert rule inet varve forward accept");
  await expectAnswers(sandbox, { ...expected, [`203.0.113.2:${OTHER_PORT}`]: REFUSED });
  await shell(network.host, "ip address del 203.0.113.2/24 dev eth0");

  const rules = await shell(network.host, "nft list ruleset");
  const forbidden = /set forbidden \{[^}]*\}/.exec(rules)?.[0];
  for (const range of ["169.254.0.0/16", "100.100.100.200", "168.63.129.16"]) expect(forbidden).toContain(range);
  expect(rules).toMatch(/chain from_guest \{\s*meta nfproto != ipv4 drop/);
  expect(await shell(own.namespace, "ip -6 address; ip -6 route")).toBe("");
  expect(await shell(network.host, "ip -6 address")).not.toContain("varve");
});

test("a guest cannot send from another address, and the outside cannot call it", async () => {
  const sandbox = await create();
  const { address } = await linkOf(server, sandbox);
  await using outside = createSocket("udp4").bind({ fd: network.outside.listen("udp", OUTSIDE.public, 9) });
  await using host = createSocket("udp4").bind({ fd: network.host.listen("udp", "0.0.0.0", 9) });
  const received: string[] = [];
  outside.on("message", (message) => received.push(`${message}`));
  const script = `import socket
listener = socket.socket(type=socket.SOCK_DGRAM); listener.bind(("", 9))
for source in "${OUTSIDE.second}", "${address}", "192.0.0.2":
    s = socket.socket(type=socket.SOCK_DGRAM); s.setsockopt(0, socket.IP_TRANSPARENT, 1); s.bind((source, 0))
    s.sendto(source.encode(), ("${OUTSIDE.public}", 9))
print(listener.recv(99).decode())`;
  const heard = sandbox.commands.run(`python3 -Sc '${script}'`, { user: "root", timeoutMs: 0 });
  await eventually(() => expect(received).toEqual(["192.0.0.2"]));

  // Without iptables' policy, only the server's own rules stand in the way.
  await shell(network.host, "iptables-nft -P FORWARD ACCEPT");
  await shell(network.outside, `ip route add ${address} via ${HOST.public}`);
  await new Promise((resolve) => outside.send("from outside", 9, address, resolve));
  host.send("from the host", 9, address);
  expect((await heard).stdout).toBe("from the host\n");
  await shell(network.host, "iptables-nft -P FORWARD DROP");
});

test("allowOut wins over denyOut, and a change cuts only the flows that it forbids", async () => {
  const sandbox = await create({ network: { denyOut: ["203.0.113.8/29"], allowOut: [OUTSIDE.second] } });
  await expectAnswers(sandbox, {
    [OUTSIDE.public]: REFUSED,
    [OUTSIDE.second]: reached(OUTSIDE.second),
    [OUTSIDE.dns]: reached(OUTSIDE.dns),
  });
  await sandbox.updateNetwork({});
  const waiting: ServerResponse[] = [];
  network.serve(
    network.outside,
    81,
    createServer((_, response) => waiting.push(response)),
  );
  const flows = sh(
    sandbox,
    `exec 3<>/dev/tcp/${OUTSIDE.public}/81 4<>/dev/tcp/${OUTSIDE.second}/81
    for fd in 3 4; do printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&$fd; done
    tail -n1 <&4; echo; echo >&3; cat <&3 2>&1; true`,
  );
  await eventually(() => expect(waiting).toHaveLength(2));
  await sandbox.updateNetwork({ denyOut: [OUTSIDE.public] });
  for (const response of waiting) response.end("late");
  expect(await flows).toBe("late\ncat: -: Connection reset by peer");
});

test("a policy holds from a restored guest's first instruction", async () => {
  let calls = 0;
  network.serve(
    network.outside,
    82,
    createServer().on("connection", (socket) => socket.end(`${++calls}`)),
  );
  const parent = await create();
  const caller = `while :; do : <>/dev/tcp/${OUTSIDE.public}/82 || : >/tmp/refused; done`;
  await sh(parent, `setsid bash -c '${caller}' >/dev/null 2>&1 &`);
  await eventually(() => expect(calls).toBeGreaterThan(0));
  const { snapshotId } = await parent.createSnapshot();
  await parent.kill();
  const before = calls;
  const child = await create({ allowInternetAccess: false }, snapshotId);
  await child.files.remove("/tmp/refused").catch(() => {});
  await eventually(async () => expect(await child.files.exists("/tmp/refused")).toBe(true));
  const asked = network.queries.length;
  await expectAnswers(child, { "outside.test": UNKNOWN, [OUTSIDE.private]: REFUSED, [`${OUTSIDE.dns}:53`]: REFUSED });
  expect([calls, network.queries.length]).toEqual([before, asked]);
});

test("allowed domains resolve and open their addresses, through pause, fork and a crash", async () => {
  network.names.set("a.b.wild.test", [OUTSIDE.second]).set("wild.test", [OUTSIDE.third]);
  network.names.set("host.wild.test", [HOST.public]).set("inner.wild.test", ["10.8.0.1", HOST.private]);
  network.names.set(
    "many.wild.test",
    Array.from({ length: 60 }, (_, index) => `203.0.113.${100 + index}`),
  );
  network.queries.length = 0;
  const sandbox = await create({ network: { denyOut: [ALL_TRAFFIC], allowOut: ["Outside.test", "*.wild.test"] } });
  await expectAnswers(sandbox, {
    [`${OUTSIDE.public}:80`]: REFUSED,
    "OUTSIDE.test": reached(OUTSIDE.public),
    "a.b.wild.test": reached(OUTSIDE.second),
    "wild.test": UNKNOWN,
    "secret.outside.test": UNKNOWN,
    "host.wild.test": "No address associated with hostname",
    "inner.wild.test": "No address associated with hostname",
  });
  expect(await sh(sandbox, "getent ahostsv4 many.wild.test | grep -c STREAM")).toBe("60");
  expect(new Set(network.queries)).toEqual(
    new Set(["outside.test", ...["a.b", "host", "inner", "many"].map((name) => `${name}.wild.test`)]),
  );

  const byAddress = {
    [OUTSIDE.public]: reached(OUTSIDE.public),
    [OUTSIDE.second]: reached(OUTSIDE.second),
    [OUTSIDE.third]: REFUSED,
    "wild.test": UNKNOWN,
  };
  await server.crashAndRestart();
  await expectAnswers(sandbox, byAddress);
  await sandbox.pause();
  await sandbox.connect();
  const [child] = await forkOf(sandbox, 1);
  await Promise.all([sandbox, child].map((each) => expectAnswers(each, byAddress)));

  await child.updateNetwork({ denyOut: [ALL_TRAFFIC], allowOut: ["*.wild.test"] });
  await expectAnswers(child, { ...byAddress, [OUTSIDE.public]: REFUSED });
  await expectAnswers(sandbox, byAddress);
});

test("a tenant's name server answers for its allowed domains, and for no others", async () => {
  const policy = { denyOut: [ALL_TRAFFIC], allowOut: ["own.test"] };
  const sandbox = await create({ network: { ...policy, dnsServers: [TENANTS_DNS] } });
  const expected = { "own.test": reached(OUTSIDE.second), "other.test": UNKNOWN, [TENANTS_DNS]: reached(TENANTS_DNS) };
  await expectAnswers(sandbox, expected);
  await sandbox.files.write("/etc/resolv.conf", `nameserver ${TENANTS_DNS}\noptions use-vc\n`, { user: "root" });
  await expectAnswers(sandbox, expected);

  const asked: unknown[] = [];
  await using hostsOwn = createSocket("udp4").bind({ fd: network.host.listen("udp", HOST.public, 53) });
  hostsOwn.on("message", (query) => asked.push(query));
  await sandbox.updateNetwork({ ...policy, dnsServers: [HOST.public] });
  await sandbox.files.write("/etc/resolv.conf", `nameserver ${HOST.public}\n`, { user: "root" });
  await expectAnswers(sandbox, { "own.test": "Temporary failure in name resolution" });
  expect(asked).toEqual([]);
});

test("bandwidth is limited in each direction, also in a fork", async () => {
  const limits = { egressBytesPerSecond: 100_000, ingressBytesPerSecond: 200_000 };
  const created = await server.request("POST", "/sandboxes", { templateID: "base", timeout: 600, limits });
  const { sandboxID } = (await created.json()) as { sandboxID: string };
  const [child] = await forkOf(await Sandbox.connect(sandboxID, server.sdk), 1);
  const queues = await shell((await linkOf(server, child)).namespace, "tc qdisc");
  expect(queues).toMatch(/dev veth0 .* rate 800Kbit/);
  expect(queues).toMatch(/dev tap0 .* rate 1600Kbit/);
  // The outside takes the times, so that starting the guest's programs counts for neither direction.
  const times: number[] = [];
  const peer = createTcpServer((socket) => {
    times.push(performance.now());
    socket.on("end", () => times.push(performance.now()));
    socket.on("data", () => {
      if (socket.bytesRead !== limits.egressBytesPerSecond) return;
      times.push(performance.now());
      socket.write(Buffer.alloc(limits.ingressBytesPerSecond));
    });
  });
  network.serve(network.outside, 83, peer);
  const exchange = `exec 3<>/dev/tcp/${OUTSIDE.public}/83
    head -c ${limits.egressBytesPerSecond} /dev/zero >&3; head -c ${limits.ingressBytesPerSecond} <&3 | wc -c`;
  expect(await sh(child, exchange)).toBe(`${limits.ingressBytesPerSecond}`);
  await eventually(() => expect(times).toHaveLength(3));
  expect(times[1] - times[0]).toBeGreaterThan(900);
  expect(times[2] - times[1]).toBeGreaterThan(900);
});

test("links outlast a flushed firewall and a new range, and stopping leaves the host as it was", async () => {
  const sandbox = await create();
  const expected = { "outside.test": reached(OUTSIDE.public), [`${HOST.public}:${OTHER_PORT}`]: REFUSED };
  // A route that would stop a start does not stop the repair.
  await shell(network.host, "ip route add 10.213.255.0/24 dev eth0");
  await shell(network.host, "nft delete table $(nft list tables | grep -o 'inet varve.*')");
  await expectAnswers(sandbox, { [`${HOST.public}:${OTHER_PORT}`]: REFUSED });
  await eventually(async () => expect(await shell(network.host, "nft list tables")).toContain("varve"));
  await shell(network.host, "ip route del 10.213.255.0/24");
  await expectAnswers(sandbox, expected);

  await server.signal("SIGKILL");
  await server.launch(["--network-range", "172.20.0.0/28"]);
  await expectAnswers(sandbox, expected);
  expect((await linkOf(server, sandbox)).address).toMatch(/^172\.20\.0\./);
  expect(await shell(network.host, HOST_STATE)).not.toContain("10.213.");

  await server.signal("SIGKILL");
  const [program, ...args] = entering(network.host);
  await output(program, [...args, VARVE, "stop", "--data-dir", server.directory]);
  expect(await shell(network.host, HOST_STATE)).toBe(untouched);
  expect(await readdir(join(server.directory, "network"))).toEqual([]);
  await server.launch();
});
