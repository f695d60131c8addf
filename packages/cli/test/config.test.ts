import { mkdtempDisposableSync, readFileSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Command } from "commander";
import { afterAll, expect, test } from "vitest";
import { output, run, VARVE } from "../../../test/support/run.ts";
import { addGatewayCommand } from "../src/commands/gateway.ts";
import { addSchedulerCommand } from "../src/commands/scheduler.ts";
import { addServerCommands } from "../src/commands/server.ts";
import { checkSettings } from "../src/config/checks.ts";
import { nearest } from "../src/config/nearest.ts";
import { misspeltVariables, resolveSettings } from "../src/config/resolve.ts";
import { keysOf, schemaOf } from "../src/config/schema.ts";

const scratch = mkdtempDisposableSync(join(tmpdir(), "varve-config-"));
const FILE = join(scratch.path, "varve.toml");
afterAll(() => scratch.remove());

function makeProgram(): Command {
  const program = new Command();
  for (const add of [addServerCommands, addGatewayCommand, addSchedulerCommand]) add(program);
  return program;
}

const schema = schemaOf(makeProgram());

async function settle(file: string | Buffer, env: NodeJS.ProcessEnv = {}, [name, ...flags] = ["serve"]) {
  writeFileSync(FILE, file);
  const command = makeProgram().commands.find((command) => command.name() === name) as Command;
  command.parseOptions(flags);
  await resolveSettings(command, name === "stop" ? "serve" : name, schema, { VARVE_CONFIG: FILE, ...env });
  return command.opts();
}

const SAMPLE = `domain = "all.test"
port = 1
data_dir = "data"
repository = "s3://bucket/prefix"

[serve]
port = 2
cache-size = "20 gb"
expire-after = "1d 12h"
overcommit = 1.5
io-uring = false
network-allow = ["10.1.0.0/16", "10.2.0.5:5432"]
allow-boot-arg = ["console=ttyS0,9600"]

[serve.node-label]
zone = "a"

[gateway]
scheduler = "http://a.test, http://b.test"
`;

test.each([
  ["LF", SAMPLE],
  ["a BOM and CRLF", `\uFEFF${SAMPLE.replaceAll("\n", "\r\n")}`],
])("a file with %s gives each command its own settings", async (_, text) => {
  expect(await settle(text)).toMatchObject({
    domain: "all.test",
    port: 2,
    host: "127.0.0.1",
    dataDir: join(scratch.path, "data"),
    repository: "s3://bucket/prefix",
    cacheSize: 20 * 2 ** 30,
    expireAfter: 36 * 3600,
    overcommit: 1.5,
    ioUring: false,
    networkAllow: ["10.1.0.0/16", "10.2.0.5:5432"],
    allowBootArg: ["console=ttyS0,9600"],
    nodeLabel: { zone: "a" },
  });
  const scheduler = ["http://a.test", "http://b.test"];
  expect(await settle(text, {}, ["gateway"])).toMatchObject({ domain: "all.test", port: 1, scheduler });
  expect(await settle(text, {}, ["stop"])).toMatchObject({ dataDir: join(scratch.path, "data") });
});

test("a flag comes before a variable, and a variable before the file", async () => {
  const env = {
    VARVE_PORT: "3",
    VARVE_DOMAIN: "",
    VARVE_CACHE_SIZE: " 1G\r",
    VARVE_IO_URING: "1",
    VARVE_NETWORK_ALLOW: "10.3.0.0/16",
    VARVE_NODE_LABEL: "a=1, b=two words",
  };
  const flags = await settle(SAMPLE, env, ["serve", "--port", "4", "--network-allow", "10.4.0.0/16"]);
  expect(flags).toMatchObject({ port: 4, domain: "all.test", cacheSize: 2 ** 30, ioUring: true });
  expect([flags.networkAllow, flags.nodeLabel]).toEqual([["10.4.0.0/16"], { a: "1", b: "two words" }]);
});

test("a secret's variable comes before a file that the configuration names", async () => {
  const text = 'cluster-token-file = "/token"';
  expect((await settle(text)).clusterTokenFile).toBe("/token");
  expect((await settle(text, { VARVE_CLUSTER_TOKEN: "secret" })).clusterTokenFile).toBeUndefined();
});

test.each([
  ['\ncahce-size = "1G"', ':2: there is no setting "cahce-size". The nearest is cache-size.'],
  ['[serve]\r\n\r\n"poolSize" = 1', ':3: there is no setting "poolSize". The nearest is pool-size.'],
  ["port = 1\n[server]\nport = 1", ":2: there is no section [server]. The nearest is [serve]."],
  ['[network]\nrange = "10.0.0.0/16"', ":1: there is no section [network]. The nearest is the key network-range"],
  ["[gateway]\npool-size = 1", ":2: pool-size is no setting of [gateway]. Move it to [serve]."],
  ["port = 1\n[gateway]\nport = 70000", ":3: port cannot be 70000. Give a whole number from 0 to 65535."],
  ["port = 99999999999999999999", ":1: port cannot be"],
  ["port = [1, 2]", ":1: port cannot be [1,2]. Give one value"],
  ['cache-size = "1,5 GB"', ':1: cache-size cannot be "1,5 GB". Give a size such as'],
  ["expire-above = 500", "That would be bytes. Give a unit, as in 500MiB or 500GiB."],
  ["memory-limit = 8192", "That would be bytes."],
  ["expire-after = 30", "That would be seconds. Give a unit, as in 30d or 30h."],
  ['expire-after = "6M"', "M would be minutes."],
  ["expire-after = 0", "That would delete every template."],
  ['expire-above = "0 GiB"', "That would delete every template."],
  ['cache-size = "1KiB"', "Give a size from 1MiB to 2TiB."],
  ['host = "0.0.0.0:8000"', "with no port or brackets"],
  ['domain = "https://a.test/"', "with no scheme or *"],
  ['domain = "*.a.test"', "with no scheme or *"],
  ['extension-url = "nope"', "Give a URL such as"],
  ["repository = false", "It is no switch."],
  ['api-kye = "k"', "The nearest is api-key. But api-key is a secret"],
  [
    '[serve]\nschedular = "s"',
    "The nearest is scheduler. But scheduler is no setting of [serve]. Move it to [gateway].",
  ],
  ["[[serve]]\nport = 1", "serve is a section. Write it as [serve]"],
  ['workspace = { a = "/b" }', "Give a list"],
  ['admission-wait = "30d"', "Give a duration from 0s to 1d."],
  ['vmm = "kvm"', ':1: vmm cannot be "kvm". Allowed choices are auto, firecracker, qemu.'],
  ['emulate = "maybe"', "Give true or false."],
  ['host = ""', "Give a value, or leave the setting out."],
  ['data-dir = "~/varve"', "Give the whole path."],
  ["pool-size = 1\npool_size = 2", ":2: pool-size is set twice."],
  ["port = 1\nport = 2", "Give each key once"],
  ["\n\ncache-size = 20GiB", ":3: this is not TOML"],
  ["port =\u00A01", "no-break space"],
  ["# Old Mac\rport = 1\r", "not with CR alone"],
  [Buffer.from("\uFEFFport = 1", "utf16le"), "Save it as UTF-8."],
  ["#".repeat(2 ** 20 + 1), "larger than 1 MiB"],
])("bad file %# is refused with its place and the mend", async (text, message) => {
  await expect(settle(text)).rejects.toThrow(message);
});

test.each(['cluster-token = "hunter2"', "api_key = hunter2", 'advertise-url = "http://me:hunter2@a.test"'])(
  "the refusal of %s does not repeat the secret",
  async (text) => {
    await expect(settle(text)).rejects.toThrow(/^(?!.*hunter2).*varve\.toml:1: /s);
  },
);

test.each(["--data-dir", "--cache-dir", "--repository", "--allow-boot-arg"])("an empty %s is refused", async (flag) => {
  await expect(settle("", {}, ["serve", flag, ""])).rejects.toThrow(`${flag} is empty.`);
});

test.each([
  ['network-range = "banana"', "is not an IPv4 address or CIDR block"],
  ['network-dns = ["a.test"]', "is not an address"],
  ['workspace = "foo"', "A workspace is"],
  ['repository = "s3:bucket"', "A repository is"],
  ['kernel = "none"', "has no vmlinux"],
  ['tls-cert = "a.pem"', "Give both"],
])("the check before a restart refuses %s, as the start would", async (text, message) => {
  await expect(settle(text).then(checkSettings)).rejects.toThrow(message);
});

test("a bad or misspelt variable is named", async () => {
  await expect(settle("", { VARVE_POOL_SIZE: "two" })).rejects.toThrow('VARVE_POOL_SIZE: pool-size cannot be "two".');
  await expect(settle("", { VARVE_CONFIG: join(scratch.path, "none") })).rejects.toThrow(/none \(ENOENT\)/);
  const env = { VARVE_CAHCE_SIZE: "1", VARVE_APIKEY: "k", VARVE_URL: "u", VARVE_GATEWAY_SERVICE_HOST: "h" };
  expect(misspeltVariables(schema, env)).toEqual([
    "VARVE_CAHCE_SIZE is no setting, and is ignored. The nearest is VARVE_CACHE_SIZE.",
    "VARVE_APIKEY is no setting, and is ignored. The nearest is VARVE_API_KEY.",
  ]);
});

test("every key is found again with two letters swapped", () => {
  const keys = keysOf(schema);
  const found = [...keys].map((key) => nearest(key[1] + key[0] + key.slice(2), keys).name);
  expect(found).toEqual([...keys]);
});

test("the command shows its settings, and names the nearest flag and variable", async () => {
  writeFileSync(FILE, SAMPLE);
  const env = { VARVE_HOST: "::1", VARVE_PROT: "1" };
  const shown = await run(VARVE, ["serve", "--config", FILE, "--pool-size", "3", "--show-config"], { env });
  expect(shown.stdout.split("\n").map((line) => line.split(/ {2,}/))).toEqual(
    expect.arrayContaining([
      ["port", "2", `${FILE}:7`],
      ["host", '"::1"', "VARVE_HOST"],
      ["pool-size", "3", "flag"],
      ["vmm", '"auto"', "default"],
    ]),
  );
  expect(shown).toMatchObject({ status: 0, stderr: expect.stringContaining("The nearest is VARVE_PORT.") });
  expect((await run(VARVE, ["serve", "--show-config", "--cahce-size", "1"])).stderr).toContain("mean --cache-size?");
  expect((await run(VARVE, ["serve", "--show-config", "--tls-key", "a.pem"])).stderr).toContain("Give both");
});

test("docs/configuration.md is current", async () => {
  const page = readFileSync(join(import.meta.dirname, "../../../docs/configuration.md"), "utf8");
  expect(page.trim(), "Run: bin/varve __reference > docs/configuration.md").toBe(await output(VARVE, ["__reference"]));
});
