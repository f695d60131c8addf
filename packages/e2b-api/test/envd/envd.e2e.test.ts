import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { request as httpRequest } from "node:http";
import { Readable } from "node:stream";
import { gzipSync } from "node:zlib";
import {
  AuthenticationError,
  FileNotFoundError,
  type FilesystemEvent,
  InvalidArgumentError,
  type Sandbox,
  TimeoutError,
} from "e2b";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { eventually, forkOf, sh } from "../../../../test/support/guests.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { Code, EnvdClient, Signal } from "../../src/envd/client.ts";
import { createSubject, type RawRequest, type Reply, routing, type Subject, send } from "./support.ts";

let server: TestServer;
let subject: Subject;
let sandbox: Sandbox;
/** Speaks binary protobuf, where the SDK speaks JSON. */
let binary: EnvdClient;

beforeAll(async () => {
  server = await TestServer.start();
  subject = await createSubject(server, { envs: { SHARED: "sandbox" } });
  ({ sandbox } = subject);
  binary = new EnvdClient({ url: new URL(server.url), sandboxId: sandbox.sandboxId, accessToken: subject.accessToken });
});
afterAll(async () => {
  binary?.[Symbol.dispose]();
  await server?.[Symbol.asyncDispose]();
  expect(server.log).not.toMatch(/envd failed|request to a sandbox failed|Warning/);
});

const md5 = (bytes: Uint8Array): string => createHash("md5").update(bytes).digest("hex");
const envd = (path: string, request: RawRequest = {}, { headers } = subject): Promise<Reply> =>
  send(server, path, { ...request, headers: { ...headers, ...request.headers } });

async function call(method: string, body: object, from = subject): Promise<{ status: number; body: unknown }> {
  const reply = await envd(
    `/${method}`,
    { headers: { "content-type": "application/json" }, body: JSON.stringify(body) },
    from,
  );
  return { status: reply.status, body: JSON.parse(reply.body) };
}

describe("a command", () => {
  test("has its user, directory and variables", async () => {
    const script = 'echo "$(id -un) $PWD $HOME $SHARED $OWN $PATH"; sudo hostname > /dev/stderr';
    const { stdout, stderr } = await sandbox.commands.run(script, {
      user: "root",
      cwd: "/tmp",
      envs: { OWN: "$a 'b'", PATH: "/opt:/bin" },
    });
    expect([stdout, stderr]).toEqual(["root /tmp /root sandbox $a 'b' /opt:/bin\n", `${sandbox.sandboxId}\n`]);
    await expect(sandbox.commands.run("true", { cwd: "/nowhere" })).rejects.toThrow(InvalidArgumentError);
    await expect(sandbox.commands.run("true", { user: "stranger" })).rejects.toThrow(AuthenticationError);
  });

  test("in the background is listed, written to, left and found again", async () => {
    const handle = await sandbox.commands.run("cat; echo end", { background: true, stdin: true, envs: { A: "1" } });
    await handle.disconnect();
    expect(await sandbox.commands.list()).toMatchObject([{ pid: handle.pid, cmd: "/bin/bash", envs: { A: "1" } }]);
    await sandbox.commands.sendStdin(handle.pid, "é\n");
    const again = await sandbox.commands.connect(handle.pid);
    await again.closeStdin();
    expect((await again.wait()).stdout).toBe("é\nend\n");
    expect(await sandbox.commands.kill(handle.pid)).toBe(false);
  });

  test("is killed on request, and at its timeout even when nobody is attached", async () => {
    const killed = await sandbox.commands.run("sleep 100", { background: true });
    await expect(killed.sendStdin("x")).rejects.toThrow("start the command with stdin");
    expect(await killed.kill()).toBe(true);
    await expect(killed.wait()).rejects.toMatchObject({ exitCode: -1, error: "signal: killed" });
    await expect(sandbox.commands.run("sleep 1000", { timeoutMs: 1500 })).rejects.toThrow(TimeoutError);
    await (await sandbox.commands.run("sleep 1000", { background: true, timeoutMs: 3000 })).disconnect();
    await eventually(async () => expect(await sandbox.commands.list()).toEqual([]));
  });

  test("on a terminal is resized and interrupted", async () => {
    let screen = "";
    const onData = (data: Uint8Array): void => {
      screen += Buffer.from(data);
    };
    const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData, timeoutMs: 0 });
    const type = (keys: string): Promise<void> => sandbox.pty.sendInput(terminal.pid, Buffer.from(keys));
    await sandbox.pty.resize(terminal.pid, { cols: 132, rows: 43 });
    await type("sh -c 'stty size; exec sleep 1000'\n");
    await eventually(() => expect(screen).toContain("43 132"));
    await type("\x03");
    await eventually(() => expect(screen).toMatch(/\^C[^$]*\$ $/));
    await type("nohup sleep 5 > /dev/null 2>&1 & exit 7\n");
    await expect(terminal.wait()).rejects.toMatchObject({ exitCode: 7 });
  });

  test("that is silent gets keepalives, and is found by its tag", async () => {
    const options = { headers: { "keepalive-ping-interval": "1" } };
    const process = { selector: { case: "tag", value: "quiet" } } as const;
    const seen = [];
    for await (const { event } of binary.processes.start(
      { process: { cmd: "sleep", args: ["1000"] }, tag: "quiet" },
      options,
    )) {
      if (seen.push(event?.event) === 3) await binary.processes.sendSignal({ process, signal: Signal.SIGTERM });
    }
    expect(seen.slice(0, 3).map((event) => event?.case)).toEqual(["start", "keepalive", "keepalive"]);
    expect(seen.at(-1)?.value).toMatchObject({ exited: false, status: "signal: terminated" });
    await expect(binary.processes.closeStdin({ process })).rejects.toMatchObject({ code: Code.NotFound });
  });

  test("may have a timeout that no timer of Node's can hold", async () => {
    const request = { process: { cmd: "sleep", args: ["0.2"] } };
    const headers = { "connect-timeout-ms": "9999999999" };
    const events = await Array.fromAsync(binary.processes.start(request, { headers }));
    expect(events.at(-1)?.event?.event.value).toMatchObject({ status: "exit status 0" });
  });

  test("takes a stream of input as it comes", async () => {
    const handle = await sandbox.commands.run("head -n 1; head -n 1", { background: true, stdin: true });
    const line = (text: string) =>
      ({ case: "data", value: { input: { input: { case: "stdin", value: Buffer.from(text) } } } }) as const;
    async function* requests() {
      yield { event: { case: "start", value: { process: { selector: { case: "pid", value: handle.pid } } } } } as const;
      yield { event: line("one\n") };
      await eventually(() => expect(handle.stdout).toBe("one\n"));
      yield { event: line("two\n") };
    }
    await binary.processes.streamInput(requests());
    expect((await handle.wait()).stdout).toBe("one\ntwo\n");
  });

  test("waits for a client that does not read, and runs on when that client goes", async () => {
    const gone = new AbortController();
    const args = ["-c", "dd if=/dev/zero bs=1M count=64 status=none; touch /tmp/all-out"];
    const events = binary.processes.start({ process: { cmd: "sh", args } }, { signal: gone.signal });
    await events[Symbol.asyncIterator]().next();
    await sh(sandbox, "sleep 3; test ! -e /tmp/all-out");
    gone.abort();
    await eventually(async () => expect(await sandbox.files.exists("/tmp/all-out")).toBe(true));
  });
});

describe("files", () => {
  test("are made, described, listed, moved and removed", async () => {
    const { files } = sandbox;
    expect([await files.makeDir("a/b"), await files.makeDir("~/a/b")]).toEqual([true, false]);
    await files.write(
      [
        { path: 'a/b/"q" é.txt', data: "text" },
        { path: "a/empty", data: "" },
      ],
      { metadata: { Kind: "note" } },
    );
    await sh(sandbox, "ln -s b a/link");
    expect(await files.list("a", { depth: 2 })).toMatchObject([
      { path: "/home/user/a/b", type: "dir", mode: 0o755, permissions: "drwxr-xr-x", owner: "user", group: "user" },
      { name: '"q" é.txt', type: "file", size: 4, permissions: "-rw-r--r--", metadata: { kind: "note" } },
      { name: "empty", size: 0 },
      { name: "link", mode: 0o755, permissions: "Lrwxrwxrwx", symlinkTarget: "/home/user/a/b" },
    ]);
    await files.write("a/empty", "full", { user: "user", metadata: { other: "x" } });
    expect((await files.rename("a/empty", "c/d/moved")).metadata).toEqual({ other: "x" });
    await expect(files.makeDir("c/d/moved")).rejects.toThrow(InvalidArgumentError);
    await files.remove("a");
    await files.remove("a");
    const missing = [files.read("a/x"), files.list("a"), files.getInfo("c/d/moved/x"), files.rename("a", "b")];
    await Promise.all(missing.map((request) => expect(request).rejects.toThrow(FileNotFoundError)));
    await expect(files.read("c")).rejects.toThrow(InvalidArgumentError);
  });

  test.each([{}, { useOctetStream: true }, { gzip: true }])("of megabytes go in and out with %o", async (options) => {
    const content = randomBytes((3 << 20) + 5);
    const data =
      "useOctetStream" in options ? (Readable.toWeb(Readable.from([content])) as ReadableStream) : new Blob([content]);
    await sandbox.files.write("/tmp/large", data, options);
    expect(md5(await sandbox.files.read("/tmp/large", { format: "bytes", ...options }))).toBe(md5(content));
  });

  test.each([
    ["bytes=2-4", 206, "234", "bytes 2-4/10"],
    ["bytes=7-", 206, "789", "bytes 7-9/10"],
    ["bytes=-2", 206, "89", "bytes 8-9/10"],
    ["bytes=8-99999999999999999999", 206, "89", "bytes 8-9/10"],
    ["bytes=10-", 416, expect.stringContaining("has 10 bytes"), "bytes */10"],
    ["bytes=0-1,4-5", 200, "0123456789", undefined],
  ])("are read in the range %s", async (range, status, body, contentRange) => {
    await sandbox.files.write("digits", "0123456789");
    const reply = await envd("/files?path=digits", { headers: { range } });
    expect([reply.status, reply.body, reply.headers["content-range"]]).toEqual([status, body, contentRange]);
  });

  test("are reached by a signed URL, for that path, direction and time alone", async () => {
    const form = new FormData();
    form.append("file", new Blob(["signed"]), "ignored");
    const uploadUrl = await sandbox.uploadUrl("a b+c", { useSignatureExpiration: 600 });
    expect((await fetch(uploadUrl, { method: "POST", body: form })).status).toBe(200);
    const url = await sandbox.downloadUrl("a b+c");
    expect(await (await fetch(url)).text()).toBe("signed");
    const refused = [
      fetch(uploadUrl),
      fetch(url, { method: "POST" }),
      fetch(url.replace("path=a", "path=x")),
      fetch(`${url}&username=root`),
    ];
    expect((await Promise.all(refused)).map(({ status }) => status)).toEqual([401, 401, 401, 401]);
    const expired = await fetch(await sandbox.downloadUrl("a b+c", { useSignatureExpiration: -10 }));
    expect(await expired.json()).toEqual({ code: 401, message: "signature is already expired" });
  });

  test("outlast an upload that breaks", async () => {
    await sandbox.files.write("precious/file", "old");
    const content = randomBytes(2 << 20);
    const path = "/files?path=precious/file";
    const head = Buffer.from('--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n');
    const replies = [
      await envd(path, { headers: { "content-encoding": "gzip" }, body: gzipSync(content).subarray(0, -20) }),
      await envd(path, { headers: { "content-encoding": "gzip" }, body: content }),
      await envd(path, {
        headers: { "content-type": "multipart/form-data; boundary=b" },
        body: Buffer.concat([head, content]),
      }),
    ];
    expect(replies.map(({ status }) => status)).toEqual([400, 400, 400]);
    const staged = "sudo ls -l /proc/1/fd | grep -c precious || true";
    const vanishing = httpRequest(server.url + path, { method: "POST", headers: subject.headers }).on(
      "error",
      () => {},
    );
    vanishing.write(content);
    await eventually(async () => expect(await sh(sandbox, staged)).toBe("1"));
    vanishing.destroy();
    await eventually(async () => expect(await sh(sandbox, staged)).toBe("0"));
    expect(await sh(sandbox, "ls -A precious; cat precious/file")).toBe("file\nold");
  });

  test("that do not fit are refused with 507", async () => {
    const mount = 'import ctypes; exit(ctypes.CDLL(None).mount(b"none", b"/tiny", b"tmpfs", 0, b"size=1m"))';
    await sh(sandbox, `sudo mkdir /tiny; sudo python -c '${mount}'`);
    expect((await envd("/files?path=/tiny/file", { body: Buffer.alloc(8 << 20) })).status).toBe(507);
  });

  test("are watched", async () => {
    await sandbox.files.makeDir("watched/sub");
    const events: FilesystemEvent[] = [];
    const watch = await sandbox.files.watchDir("watched", (event) => void events.push(event), {
      recursive: true,
      includeEntry: true,
    });
    await sandbox.files.write("watched/sub/large", new Blob([Buffer.alloc(1 << 20)]));
    await eventually(() =>
      expect(events).toMatchObject([
        { type: "create" },
        { type: "chmod" },
        { type: "write", entry: { size: 1 << 20 } },
      ]),
    );
    await sandbox.files.rename("watched/sub/large", "watched/moved");
    await eventually(() =>
      expect(events.slice(3)).toMatchObject([
        { type: "rename", name: "sub/large" },
        { type: "create", name: "moved" },
      ]),
    );
    await watch.stop();
    await expect(sandbox.files.watchDir("watched/moved", () => {})).rejects.toThrow(InvalidArgumentError);
  });
});

test("a polled watcher outlasts a pause, during which only the token wakes the sandbox", async () => {
  const own = await createSubject(server, { lifecycle: { onTimeout: "pause", autoResume: true } });
  const { body: watcher } = await call("filesystem.Filesystem/CreateWatcher", { path: "/tmp" }, own);
  const attached = await own.sandbox.commands.run("sleep 1000", { background: true });
  await own.sandbox.pause();
  await expect(attached.wait()).rejects.toThrow("paused");
  const tokenless = ["/health", "/envs"].map((path) => send(server, path, { headers: routing(own.sandbox, 49983) }));
  expect((await Promise.all(tokenless)).map(({ status }) => status)).toEqual([502, 401]);
  expect((await own.sandbox.getInfo()).state).toBe("paused");

  await own.sandbox.files.makeDir("/tmp/after", { user: "root" });
  const poll = () => call("filesystem.Filesystem/GetWatcherEvents", watcher as object, own);
  await eventually(async () =>
    expect((await poll()).body).toEqual({ events: [{ name: "after", type: "EVENT_TYPE_CREATE" }] }),
  );
  expect((await poll()).body).toEqual({});
  await call("filesystem.Filesystem/RemoveWatcher", watcher as object, own);
  expect((await poll()).status).toBe(404);

  const running = await own.sandbox.commands.run("sleep 1000", { background: true });
  await own.sandbox.kill();
  await expect(running.wait()).rejects.toThrow("was killed");
  expect(await own.sandbox.isRunning()).toBe(false);
});

test("a fork in the middle of traffic both ways harms neither the parent's upload nor the child", async () => {
  const { sandbox: parent } = await createSubject(server);
  await parent.files.write("/dev/shm/file", "old");
  const flood = await parent.commands.run("while :; do printf %999s; done", { background: true, timeoutMs: 0 });
  const [block, hash] = [randomBytes(1 << 20), createHash("md5")];
  let forking: Promise<Sandbox[]> = Promise.resolve([]);
  async function* content(): AsyncGenerator<Buffer> {
    for (let count = 0; count < 32; count++) {
      if (count === 16) forking = forkOf(parent, 2);
      hash.update(block);
      yield block;
    }
  }
  await parent.files.write("/dev/shm/file", ReadableStream.from(content()), { requestTimeoutMs: 0 });
  await flood.kill();
  const whole = hash.digest("hex");
  expect(await sh(parent, "md5sum < /dev/shm/file")).toContain(whole);
  expect(await forking).toHaveLength(2);
  for (const child of await forking) {
    expect(await child.commands.kill(flood.pid)).toBe(true);
    expect([md5(Buffer.from("old")), whole]).toContain((await sh(child, "md5sum < /dev/shm/file")).slice(0, 32));
    await child.kill();
  }
  await parent.kill();
});

test("commands run in a sandbox that has no bash", async () => {
  const own = await createSubject(server);
  await own.sandbox.files.remove("/bin/bash");
  expect(await sh(own.sandbox, "echo $0 $USER")).toBe("/bin/sh user");
  await own.sandbox.kill();
});

test("the plain routes", async () => {
  expect(JSON.parse((await envd("/envs")).body)).toMatchObject({
    SHARED: "sandbox",
    E2B_SANDBOX_ID: sandbox.sandboxId,
  });
  const metrics = JSON.parse((await envd("/metrics")).body);
  expect(metrics.cpu_count).toBe(Number(await sh(sandbox, "nproc")));
  expect(metrics.mem_used > 0 && metrics.mem_used < metrics.mem_total && metrics.disk_used < metrics.disk_total).toBe(
    true,
  );
  const headers = { origin: "http://app.localhost", "access-control-request-headers": "x-access-token" };
  const preflight = await send(server, "/files", { method: "OPTIONS", headers });
  expect(preflight.headers).toMatchObject({
    "access-control-allow-origin": "*",
    "access-control-allow-headers": "x-access-token",
  });
});

describe("bad input", () => {
  const json = (body: string): RawRequest => ({ headers: { "content-type": "application/json" }, body });
  const [STAT, SIGNAL] = ["/filesystem.Filesystem/Stat", "/process.Process/SendSignal"];

  test.each<[string, RawRequest, number, string]>([
    [STAT, json("{"), 400, "JSON"],
    [STAT, json('{"path":7}'), 400, "path"],
    [STAT, json('{"path":"a\\u0000b"}'), 400, "NUL"],
    [STAT, json(`{"path":"${"a/".repeat(5000)}a"}`), 400, "4095"],
    [STAT, { headers: { "content-type": "application/proto" }, body: Buffer.from([10, 200]) }, 400, "PathRequest"],
    [
      STAT,
      { headers: { "content-type": "application/json", "content-encoding": "gzip" }, body: "{}" },
      400,
      "decompress",
    ],
    [STAT, { headers: { "content-type": "application/json", "content-encoding": "zip" }, body: "{}" }, 415, "zip"],
    [
      STAT,
      { headers: { "content-type": "application/json", "connect-timeout-ms": "soon" }, body: "{}" },
      400,
      "timeout",
    ],
    [STAT, { headers: { "content-type": "text/plain" }, body: "{}" }, 415, ""],
    [STAT, {}, 405, "POST"],
    [STAT, { ...json("{}"), headers: { "x-access-token": "wrong" } }, 401, "X-Access-Token"],
    ["/filesystem.Filesystem/ListDir", json('{"depth":-1}'), 400, "depth"],
    ["/filesystem.Filesystem/Remove", json("{}"), 400, "path"],
    ["/filesystem.Filesystem/Remove", json('{"path":"/"}'), 400, "root"],
    ["/filesystem.Filesystem/MakeDir", json('{"path":"/proc/version/x"}'), 400, "not a directory"],
    [SIGNAL, json('{"process":{"pid":1e99},"signal":9}'), 400, "pid"],
    [SIGNAL, json('{"process":{"pid":4294967295},"signal":9}'), 404, "no such process"],
    [SIGNAL, json('{"process":{"pid":0},"signal":9}'), 404, "no such process"],
    [SIGNAL, json('{"process":{"pid":5},"signal":2}'), 400, "signal"],
    [SIGNAL, json('{"signal":9}'), 400, "process"],
    ["/files", { body: "x" }, 400, "path"],
    ["/files?path=/tmp", { body: "x" }, 400, "directory"],
    ["/files?path=x&username=stranger", {}, 401, "stranger"],
    ["/files?path=x", { headers: { "content-type": "multipart/form-data" }, body: "x" }, 400, "boundary"],
    ["/files?path=x", { headers: { "content-encoding": "br" }, body: "x" }, 415, "Content-Encoding"],
    ["/files?path=x", { headers: { "x-metadata-a": "a".repeat(5000) }, body: "x" }, 400, "X-Metadata"],
    ["/init", json("{}"), 404, "/init"],
    ["/health", { headers: { "e2b-sandbox-port": "70000" } }, 400, "E2b-Sandbox-Port"],
    ["/health", { headers: { "e2b-sandbox-id": "nothing" } }, 502, "The sandbox was not found"],
  ])("%# to %s", async (path, request, status, words) => {
    expect(await envd(path, request)).toMatchObject({ status, body: expect.stringContaining(words) });
  });

  test.each([
    ["a cut frame", "\0\0\0\0\x09{", "invalid_argument"],
    ["a frame of 2 GB", "\0\x7f\x7f\x7f\x7f{}", "resource_exhausted"],
    ["no program", "\0\0\0\0\x02{}", "process.cmd"],
    ["no frame", "", "one whole frame"],
    ["a second frame", "\0\0\0\0\x02{}\0\0\0\0\x02{}", "one whole frame"],
    ["compression that was not announced", "\x01\0\0\0\x02{}", "flags 1"],
    ["a wrong type", '\0\0\0\0\x09{"tag":7}', "StartRequest.tag"],
  ])("%s in a stream", async (_name, body, words) => {
    const reply = await envd("/process.Process/Start", {
      headers: { "content-type": "application/connect+json" },
      body,
    });
    expect(reply.body).toContain(words);
  });

  test("a message that unpacks to more than the limit is refused", async () => {
    const headers = { "content-type": "application/json", "content-encoding": "gzip" };
    expect((await envd(STAT, { headers, body: gzipSync('{"path":"/"}') })).status).toBe(200);
    expect((await envd(STAT, { headers, body: gzipSync(Buffer.alloc(9 << 20)) })).status).toBe(429);
  });

  test.each([
    [STAT, "application/json"],
    ["/process.Process/StreamInput", "application/connect+json"],
  ])("a call to %s ends at its deadline while its client is silent", async (path, type) => {
    const headers = { ...subject.headers, "content-type": type, "connect-timeout-ms": 20 };
    const request = httpRequest(server.url + path, { method: "POST", headers }).on("error", () => {});
    request.flushHeaders();
    const [reply] = await once(request, "response");
    expect((await reply.toArray()).join("")).toContain("deadline_exceeded");
    request.destroy();
  });

  test("a body that claims to be huge is refused before it is sent", async () => {
    const headers = { ...subject.headers, "content-type": "application/json", "content-length": 2 ** 31 };
    const request = httpRequest(server.url + STAT, { method: "POST", headers }).on("error", () => {});
    request.flushHeaders();
    const [reply] = await once(request, "response");
    request.destroy();
    expect(reply.statusCode).toBe(429);
    expect(await sandbox.isRunning()).toBe(true);
  });
});
