// Starts a server, drives it with the unmodified E2B SDK, and stops it. Its data stays, so `base` is built only once.
import { execFileSync, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { Sandbox } from "e2b";

const VARVE = join(import.meta.dirname, "../bin/varve");
const dataDirectory = process.env.VARVE_DEMO_DIR ?? join(import.meta.dirname, "../.varve/demo");

async function step<T>(label: string, work: () => Promise<T>, show?: (result: T) => string): Promise<T> {
  const startedAt = performance.now();
  const result = await work();
  const elapsed = `${Math.round(performance.now() - startedAt)} ms`.padStart(9);
  console.log(`${elapsed}  ${label}${show ? `: ${show(result).trim()}` : ""}`);
  return result;
}

/** Takes the SDK's variables from what the server prints, as a user would. */
async function startServer(cleanup: AsyncDisposableStack): Promise<void> {
  const apiKey = `e2b_${randomBytes(20).toString("hex")}`;
  const server = spawn(VARVE, ["serve", "--data-dir", dataDirectory, "--port", "0", "--network", "none"], {
    env: { ...process.env, VARVE_API_KEY: apiKey },
    stdio: ["ignore", "pipe", "pipe"],
  });
  const closed = once(server, "close");
  cleanup.defer(async () => {
    server.kill("SIGTERM");
    await closed;
  });
  let isReady = false;
  createInterface({ input: server.stderr }).on("line", (line) => {
    const { level, msg } = line.startsWith("{") ? JSON.parse(line) : { level: "error", msg: line };
    // Once it is ready, its events would only repeat the steps.
    if (!isReady || level !== "info") console.error(`server: ${msg}`);
  });
  for await (const line of createInterface({ input: server.stdout })) {
    const [, name, value] = /^export (\w+)=(.*)$/.exec(line) ?? [];
    if (name?.startsWith("E2B_")) process.env[name] = name === "E2B_API_KEY" ? apiKey : value;
    isReady = name === "VARVE_API_KEY";
    if (isReady) return;
  }
  await closed;
  throw new Error("The server did not start.");
}

async function demonstrate(): Promise<void> {
  await using cleanup = new AsyncDisposableStack();
  await step("start the server", () => startServer(cleanup));
  // After an interruption the server may be gone, and only this can end what it left.
  cleanup.defer(
    () => void execFileSync(VARVE, ["stop", "--data-dir", dataDirectory], { stdio: ["ignore", "ignore", 2] }),
  );

  const sandbox = await step(
    "create a sandbox",
    () => Sandbox.create(),
    ({ sandboxId }) => sandboxId,
  );
  const program = "import platform; print('Python', platform.python_version(), 'on Linux', platform.release())";
  await step(
    "run Python",
    () => sandbox.commands.run(`python -c "${program}"`),
    ({ stdout }) => stdout,
  );
  await step(
    "write a file",
    () => sandbox.files.write("hello.txt", "Hello from Varve"),
    ({ path }) => path,
  );
  await step("read it", () => sandbox.files.read("hello.txt"), String);
  await step("pause", () => sandbox.pause());
  await step("resume", () => sandbox.connect());
  const [child] = await step("fork", () => sandbox.fork());
  if (child instanceof Error) throw child;
  await step("read it in the fork", () => child.files.read("hello.txt"), String);
  await step("kill both", () => Promise.all([sandbox.kill(), child.kill()]));
}

// Ctrl-C reaches the server too. The step under way then fails, and the clean-up runs.
process.on("SIGINT", () => {});
try {
  await demonstrate();
  console.log("Nothing is left running. For a server of your own: sudo bin/varve serve");
} catch (error) {
  console.error(`demo: ${error instanceof Error ? error.message : error}`);
  process.exitCode = 1;
}
