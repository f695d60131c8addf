// Runs a command with this process's standard streams as its own.
import { constants } from "node:os";
import { Code, Signal } from "@varve/e2b-api/envd-client";
import { CliError } from "../errors.ts";
import { RemoteProcess, writeTo } from "./remote-process.ts";
import { hasConnectCode, type Session } from "./session.ts";

const STOP_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;
const EXIT = { cannotRun: 126, notFound: 127, bySignal: 128 };

export interface CommandLine {
  readonly argv: readonly string[];
  readonly env?: Record<string, string>;
  readonly cwd?: string;
}

export function configOf({ argv: [cmd, ...args], env, cwd }: CommandLine): {
  cmd: string;
  args: string[];
  envs?: Record<string, string>;
  cwd?: string;
} {
  return { cmd, args, envs: env, cwd };
}

/** A program that cannot be run gives the exit code that a shell would. */
export async function orShellExitCode(program: string, run: Promise<number | undefined>): Promise<number | undefined> {
  try {
    return await run;
  } catch (error) {
    const isRefusal = hasConnectCode(error, Code.InvalidArgument, Code.FailedPrecondition);
    if (!isRefusal || !error.rawMessage.startsWith("Cannot run")) throw error;
    const isMissing = error.rawMessage.endsWith("no such file or directory");
    const hint = isMissing && /\s/.test(program) ? ". No shell reads it. For one: varve exec ID sh -c '...'" : "";
    console.error(`varve: ${error.rawMessage}${hint}`);
    return isMissing ? EXIT.notFound : EXIT.cannotRun;
  }
}

async function forwardInput(remote: RemoteProcess, signal: AbortSignal): Promise<void> {
  for await (const chunk of process.stdin) {
    if (!(await remote.write("stdin", chunk, signal))) return;
  }
  await remote.closeInput(signal);
}

/** Gives the exit code. The command does not outlive an interruption, or the reader of its output. */
export async function runWithPipes({ envd }: Session, command: CommandLine): Promise<number> {
  const remote = await RemoteProcess.start(envd, { process: configOf(command), stdin: true });
  using cleanup = new DisposableStack();
  const over = cleanup.adopt(new AbortController(), (controller) => controller.abort());
  const cutShort = Promise.withResolvers<number>();
  const stop = (signal: Signal, exitCode: number): Promise<void> =>
    remote.kill(signal).catch(() => cutShort.resolve(exitCode));

  let interruption: number | undefined;
  for (const name of STOP_SIGNALS) {
    const onSignal = (): void => {
      // The first asks it to end, and the second makes it.
      stop(interruption ? Signal.SIGKILL : Signal.SIGTERM, EXIT.bySignal + constants.signals[name]);
      interruption = EXIT.bySignal + constants.signals[name];
    };
    process.on(name, onSignal);
    cleanup.defer(() => process.off(name, onSignal));
  }
  // Elsewhere a closed output ends this process at once, which would leave the command running.
  process.stdout.removeAllListeners("error").on("error", (error: NodeJS.ErrnoException) => {
    if (error.code !== "EPIPE") console.error(`varve: cannot write to standard output: ${error.message}`);
    interruption ??= error.code === "EPIPE" ? EXIT.bySignal + constants.signals.SIGPIPE : 1;
    stop(Signal.SIGKILL, interruption);
  });

  cleanup.defer(() => process.stdin.destroy());
  forwardInput(remote, over.signal).catch((cause) => {
    if (over.signal.aborted) return;
    const message = `Some input may not have reached the command, which is still process ${remote.pid} in the sandbox.`;
    // If the sandbox is gone, the command's own stream says so, and says it better.
    envd.checkHealth().then(
      () => cutShort.reject(new CliError(message, { cause })),
      (error) => hasConnectCode(error, Code.FailedPrecondition) || cutShort.reject(new CliError(message, { cause })),
    );
  });
  const exited = remote.wait(async ({ source, data }) => {
    const stream = source === "stderr" ? process.stderr : process.stdout;
    if (!stream.errored) await writeTo(stream, data).catch(() => {});
  }, over.signal);
  const exitCode = await Promise.race([exited, cutShort.promise]);
  return interruption && exitCode >= EXIT.bySignal ? interruption : exitCode;
}
