// Work inside a sandbox.
import assert from "node:assert/strict";
import type { Client } from "../client.ts";
import { assertBytes, bytesOf, DISK, KEYS, MEMORY, PORT, ROOT } from "../contents.ts";
import type { Operation } from "./operation.ts";

async function write(client: Client, directory: string) {
  const member = await client.running();
  const [key, seed] = [client.random.pick(KEYS), client.newSeed()];
  const path = `${directory}/${key}`;
  await client.call(() => member.sandbox.files.write(path, new Blob([bytesOf(seed)]), ROOT));
  member.contents = new Map(member.contents).set(path, seed);
  return { member, key, path, seed };
}

async function files(client: Client): Promise<void> {
  const { member, path, seed } = await write(client, client.random.pick([DISK, DISK, MEMORY]));
  const { files } = member.sandbox;
  assertBytes(await client.call(() => files.read(path, { ...ROOT, format: "bytes" })), seed, path);
  if (!client.random.oneIn(5)) return;
  await client.call(() => files.remove(path, ROOT));
  member.contents = new Map([...member.contents].filter(([other]) => other !== path));
}

async function command(client: Client): Promise<void> {
  const { sandbox } = await client.running();
  const [lines, status] = [1 + client.random.below(5000), client.random.below(3)];
  const { stdout, stderr, exitCode } = await client.call(() =>
    sandbox.commands
      .run(`busybox seq ${lines}; echo $WORD >&2; exit ${status}`, { ...ROOT, envs: { WORD: "said" }, timeoutMs: 0 })
      .catch((error) => ("exitCode" in error ? error : Promise.reject(error))),
  );
  assert.deepEqual([exitCode, stderr], [status, "said\n"]);
  assert.ok(stdout === Array.from({ length: lines }, (_, line) => `${line + 1}\n`).join(""), "The output differs.");
}

async function terminal(client: Client): Promise<void> {
  const { sandbox } = await client.running();
  const size = { rows: 10 + client.random.below(50), cols: 40 + client.random.below(100) };
  const screen = await client.call(async () => {
    const pieces: Uint8Array[] = [];
    const onData = (piece: Uint8Array): void => void pieces.push(piece);
    const shell = await sandbox.pty.create({ ...ROOT, rows: 24, cols: 80, onData, timeoutMs: 0 });
    await sandbox.pty.resize(shell.pid, size);
    await sandbox.pty.sendInput(shell.pid, Buffer.from("busybox stty size; exit 0\n"));
    await shell.wait();
    return Buffer.concat(pieces).toString();
  });
  assert.match(screen, new RegExp(`${size.rows} ${size.cols}`));
}

/** The web server has run since the sandbox's first ancestor booted, so this also shows that processes carry on. */
async function port(client: Client): Promise<void> {
  const { member, key, seed } = await write(client, MEMORY);
  const headers = { "e2b-sandbox-id": member.sandbox.sandboxId, "e2b-sandbox-port": `${PORT}` };
  const body = await client.call(async () => {
    const response = await fetch(`${client.sdk.sandboxUrl}/${key}`, { headers });
    if (!response.ok) throw new Error(`${response.status}: ${await response.text()}`);
    return response.bytes();
  });
  assertBytes(body, seed, `Port ${PORT}`);
}

async function policy(client: Client): Promise<void> {
  const member = await client.running();
  await client.call(() => member.sandbox.updateNetwork({ allowInternetAccess: !member.online }, client.sdk));
  member.online = !member.online;
  await client.verify(member);
}

export const guestOperations: Operation[] = [
  { name: "files", weight: 16, run: files },
  { name: "command", weight: 8, run: command },
  { name: "terminal", weight: 4, run: terminal },
  { name: "port", weight: 6, run: port },
  { name: "network policy", weight: 3, run: policy },
  { name: "verify", weight: 6, run: async (client) => client.verify(await client.running()) },
];
