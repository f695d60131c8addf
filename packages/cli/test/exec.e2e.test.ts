// The commands that speak envd, against one sandbox.
import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { connect } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { eventually } from "../../../test/support/guests.ts";
import { output, VARVE } from "../../../test/support/run.ts";
import { TestServer } from "../../../test/support/server.ts";
import { Terminal } from "../../../test/support/terminal.ts";

let server: TestServer;
let id: string;
let directory: string;

beforeAll(async () => {
  server = await TestServer.start();
  id = await server.varve("start", "--timeout", "1h");
  directory = await mkdtemp(join(tmpdir(), "varve-exec-"));
});
afterAll(async () => {
  await server?.[Symbol.asyncDispose]();
  await rm(directory, { recursive: true, force: true });
});

const inGuest = (script: string): Promise<string> => server.varve("exec", id, "sh", "-c", script);
const onHost = (script: string): Promise<string> => output("sh", ["-c", script], { cwd: directory });

function launch(...args: string[]): ChildProcessWithoutNullStreams {
  const child = spawn(VARVE, args, { env: { ...process.env, ...server.env } });
  onTestFinished(() => void child.kill("SIGKILL"));
  return child;
}

describe("exec", () => {
  test("passes on arguments as they are, input, both outputs and the exit code", async () => {
    const input = randomBytes(1 << 20);
    const script = 'md5sum; printf "[%s]" "$@" "$(id -un)" "$PWD" "$A" >&2; exit 42';
    const options = ["-u", "root", "-w", "/etc", "-e", "A=b=c"];
    const args = [
      "exec",
      ...options,
      id.slice(0, 5),
      "--",
      "sh",
      "-c",
      script,
      "sh",
      "a b",
      "",
      "$HOME",
      "-u",
      "--help",
    ];
    expect(await server.cli(args, { input })).toEqual({
      status: 42,
      stdout: `${createHash("md5").update(input).digest("hex")}  -\n`,
      stderr: "[a b][][$HOME][-u][--help][root][/etc][b=c]",
    });
  });

  test.each([
    [[], ["nothing"], 127, "varve: Cannot run 'nothing': no such file or directory\n"],
    [[], ["ls -l"], 127, expect.stringContaining("varve exec ID sh -c")],
    [[], ["/etc/passwd"], 126, "varve: Cannot run '/etc/passwd': permission denied\n"],
    [[], ["sh", "-c", "kill -9 $$"], 137, ""],
    [[], ["true"], 0, ""],
    [["-u", "stranger"], ["true"], 1, "varve: The sandbox has no user named 'stranger'.\n"],
    [[], ["-u", "root", "id"], 1, "varve: Options go before the ID, as in 'varve exec -u ... ID COMMAND'.\n"],
  ])("%j %j gives %i", async (options, command, status, stderr) => {
    const input = Buffer.alloc(1 << 20);
    expect(await server.cli(["exec", ...options, id, ...command], { input })).toEqual({ status, stdout: "", stderr });
  });

  test("ends the command when it is interrupted, or its reader leaves", async () => {
    const [interrupted, unread] = [launch("exec", id, "sh", "-c", "echo; exec sleep 1000"), launch("exec", id, "yes")];
    const exits = Promise.all([once(interrupted, "exit"), once(unread, "exit")]);
    await Promise.all([once(interrupted.stdout, "data"), once(unread.stdout, "data")]);
    interrupted.kill("SIGINT");
    unread.stdout.destroy();
    expect((await exits).map(([status]) => status)).toEqual([130, 141]);
    expect(await inGuest("pgrep -c 'sleep|yes' || true")).toBe("0");
  });

  test("carries on through a crash of the server", async () => {
    const child = launch("exec", id, "sh", "-c", "echo before; read line; echo $line; exit 3");
    const exit = once(child, "exit");
    await once(child.stdout, "data");
    const rest = text(child.stdout);
    await server.crashAndRestart();
    child.stdin.write("after\n");
    // What was read in the last moment before a crash may come twice.
    expect(await rest).toMatch(/^(before\n)?after\n$/);
    expect((await exit)[0]).toBe(3);
  });
});

describe("connect", () => {
  test("reads commands from a pipe", async () => {
    expect(await server.cli(["cn", id], { input: "whoami\nexit 9\n" })).toEqual({
      status: 9,
      stdout: "user\n",
      stderr: "",
    });
  });

  test("is a terminal that resizes, interrupts, detaches, returns and is restored", async () => {
    await using terminal = await Terminal.open(server.env);
    const watched = (args: string): string =>
      `clear; a=$(stty -g); '${VARVE}' ${args}; s=$?; [ "$a" = "$(stty -g)" ] && echo restored $s`;

    await terminal.type(watched(`connect ${id}`));
    await terminal.sees(/user@\w+:~\$/);
    await terminal.tmux("resize-window", "-x", "120", "-y", "40");
    await terminal.type(
      "kept=yes; sh -c 'until [ \"$(stty size)\" = \"40 120\" ]; do :; done; echo re''sized; sleep 1000'",
    );
    await terminal.sees(/resized/);
    await terminal.press("C-c");
    await terminal.sees(/\^C\s+user@/);
    await terminal.press("C-]");
    const [, command] = await terminal.sees(/To return: varve (.*--attach \d+)\s+restored 0/);

    await terminal.type(watched(command));
    await terminal.sees(/^user@\w+:~\$/);
    await terminal.type("echo kept $kept; exit 6");
    await terminal.sees(/kept yes\s+logout\s+restored 6/);

    await terminal.type(watched("start"));
    const [, started] = await terminal.sees(/user@(\w+):~\$/);
    await server.varve("rm", started);
    await terminal.sees(/was killed.*\s+restored 1/);
  });
});

describe("upload and download", () => {
  const DESCRIBE = "find . -printf '%p %y %m %l\\n' | LC_ALL=C sort; find . -type f -exec md5sum {} + | LC_ALL=C sort";

  test("keep a tree's content, modes and links", async () => {
    await onHost(`mkdir -p 'my tree/empty' 'my tree/sub' back; cd 'my tree'; head -c 1500000 /dev/urandom > sub/large;
      echo a > 'é "x" %20+&.sh'; : > secret; chmod 755 é*; chmod 600 secret; chmod 710 sub; ln -s sub/../secret link; ln -s /no/where lost`);
    const expected = await onHost(`cd 'my tree'; ${DESCRIBE}`);
    await server.varve("upload", id, join(directory, "my tree"));
    expect(await inGuest(`cd 'my tree'; find . ! -user user; ${DESCRIBE}`)).toBe(expected);
    await server.varve("download", id, "my tree", join(directory, "back"));
    expect(await onHost(`cd 'back/my tree'; ${DESCRIBE}`)).toBe(expected);
  });

  test("a download replaces a file only when forced, and never through a link", async () => {
    const [local, bystander] = [join(directory, "note"), join(directory, "bystander")];
    await writeFile(local, "new");
    await server.varve("upload", id, local, "/tmp/deep/er/");
    await onHost("echo old > bystander; ln -sf bystander note");
    const args = ["download", id, "/tmp/deep/er/note", directory];
    expect(await server.cli(args)).toMatchObject({
      status: 1,
      stderr: `varve: ${local} exists. Add --force to replace it.\n`,
    });
    await server.varve(...args, "--force");
    expect([await readFile(local, "utf8"), await readFile(bystander, "utf8")]).toEqual(["new", "old\n"]);
  });

  test.each(["upload", "download"])("%s names a source that is missing", async (verb) => {
    const { status, stderr } = await server.cli([verb, id, "/no/such/thing", directory]);
    expect([status, stderr]).toEqual([1, expect.stringMatching(/^varve: .*\/no\/such\/thing.*\n$/)]);
  });
});

test("port-forward carries plain TCP, half-closed too", async () => {
  const program = `import socket; s = socket.create_server(("127.0.0.1", 7000)); print(flush=True); c = s.accept()[0]
c.sendall(c.makefile("rb").read().upper())`;
  await once(launch("exec", id, "python", "-c", program).stdout, "data");
  const forwarder = launch("port-forward", id, "0:7000");
  const port = Number(/:(\d+) to port 7000/.exec(`${await once(forwarder.stdout, "data")}`)?.[1]);
  expect(await text(connect(port, "127.0.0.1").end("a".repeat(1 << 20)))).toBe("A".repeat(1 << 20));
  expect((await server.cli(["port-forward", id, `${port}:80`])).stderr).toContain("EADDRINUSE");
  await eventually(() => expect(inGuest("! ss -ltn | grep 7000")).resolves.toBe(""));
  const complaint = once(forwarder.stderr, "data");
  expect(await text(connect(port, "127.0.0.1"))).toBe("");
  expect(`${await complaint}`).toContain("port is not open");
  forwarder.kill("SIGINT");
  expect((await once(forwarder, "exit"))[0]).toBe(0);
});
