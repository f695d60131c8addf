import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { type Guest, GuestError, type ProcessEvent, type ProcessExit, type ProcessReader } from "@varve/runtime";
import { z } from "zod";
import { type Call, invalid, type Service, streamOf } from "./call.ts";
import { hasCode } from "./errors.ts";
import { endOf } from "./exit-status.ts";
import {
  type EventResponseSchema,
  type Process,
  type ProcessInput,
  type ProcessSelector,
  type PTY,
  Signal,
} from "./gen/process_pb.ts";
import type { SandboxDirectory } from "./sandboxes.ts";

type EventResponse = MessageInitShape<typeof EventResponseSchema>;

const LOGGED_PROGRAM_LENGTH = 100;
const DEFAULT_TERMINAL = { columns: 80, rows: 24 };

/** Stored with the process in the guest, so snapshots hold it: fields may be added, and none may change. */
const labelSchema = z.object({
  version: z.literal(1),
  config: z.object({
    cmd: z.string(),
    args: z.array(z.string()),
    envs: z.record(z.string(), z.string()),
    cwd: z.string().optional(),
  }),
  tag: z.string().optional(),
  terminal: z.boolean(),
});
type Label = z.infer<typeof labelSchema>;

function parseLabel(text: string | undefined): Label | undefined {
  try {
    return labelSchema.parse(JSON.parse(text ?? ""));
  } catch {
    return undefined;
  }
}

async function listProcesses(guest: Guest): Promise<(Label & { pid: number })[]> {
  return (await guest.processes.list()).flatMap(({ pid, label }) => {
    const parsed = parseLabel(label);
    return parsed ? [{ ...parsed, pid }] : [];
  });
}

async function pidOf(guest: Guest, process: ProcessSelector | undefined): Promise<number> {
  const selector = process?.selector;
  if (selector?.case === "pid") return selector.value;
  if (selector?.case !== "tag") throw invalid("process must have a pid or a tag.");
  const found = (await listProcesses(guest)).find(({ tag }) => tag === selector.value);
  if (!found) throw new ConnectError(`No process with the tag '${selector.value}' is running.`, Code.NotFound);
  return found.pid;
}

/** Whether each process that has been asked about has a terminal, so that a keystroke is one round trip. */
class Terminals {
  static readonly #KNOWN_MAX = 1024;
  readonly #known = new WeakMap<Guest, Map<number, boolean>>();

  note(guest: Guest, pid: number, terminal: boolean): void {
    const known = this.#known.get(guest) ?? new Map();
    if (known.size >= Terminals.#KNOWN_MAX) known.clear();
    this.#known.set(guest, known.set(pid, terminal));
  }

  async require(guest: Guest, pid: number, wanted: boolean): Promise<void> {
    const terminal = this.#known.get(guest)?.get(pid) ?? parseLabel(await guest.processes.label(pid))?.terminal;
    if (terminal === undefined) throw new ConnectError(`Process ${pid} is not running.`, Code.NotFound);
    this.note(guest, pid, terminal);
    if (terminal === wanted) return;
    const message = terminal ? "has a terminal, so its input is pty and ends with Ctrl-D" : "has no terminal";
    throw new ConnectError(`Process ${pid} ${message}.`, Code.FailedPrecondition);
  }
}

function sizeOf({ size }: PTY): { columns: number; rows: number } {
  return size ? { columns: size.cols, rows: size.rows } : DEFAULT_TERMINAL;
}

function eventsOf(
  call: Call,
  process: ProcessReader,
  onExit?: (exit: ProcessExit) => void,
): AsyncIterable<EventResponse> {
  const of = (event: ProcessEvent): EventResponse => {
    if (event.type !== "exit") {
      const output = { case: event.type === "terminal" ? "pty" : event.type, value: event.data } as const;
      return { event: { event: { case: "data", value: { output } } } };
    }
    onExit?.(event);
    return { event: { event: { case: "end", value: endOf(event) } } };
  };
  return streamOf<ProcessEvent, EventResponse>(call, process, {
    first: { event: { event: { case: "start", value: { pid: process.pid } } } },
    keepalive: { event: { event: { case: "keepalive", value: {} } } },
    of,
  });
}

export function createProcessService(sandboxes: SandboxDirectory): Service<typeof Process> {
  const terminals = new Terminals();

  const send = async (call: Call, pid: number, message: ProcessInput | undefined): Promise<void> => {
    const { guest } = call;
    if (!message?.input.case) throw invalid("input must have stdin or pty.");
    await terminals.require(guest, pid, message.input.case === "pty");
    try {
      await guest.processes.write(pid, message.input.value, call.signal);
    } catch (error) {
      if (!hasCode(error, "EBADF", "EPIPE", "EIO")) throw error;
      const reason = `The input of process ${pid} is closed. To write to it, start the command with stdin set to true.`;
      throw new ConnectError(reason, Code.FailedPrecondition);
    }
  };

  return {
    async list(_request, call) {
      const processes = await listProcesses(call.guest);
      return { processes: processes.map(({ config, pid, tag }) => ({ config, pid, tag })) };
    },

    async start({ process: config, pty, tag, stdin = true }, call) {
      const { guest, userName, timeoutMs } = call;
      if (!config?.cmd) throw invalid("process.cmd must name a program.");
      call.signal.throwIfAborted();
      const { cmd, args, envs, cwd } = config;
      const terminal = pty !== undefined;
      const process = await guest.processes
        .spawn([cmd, ...args], {
          env: envs,
          cwd,
          user: userName,
          stdin,
          terminal: pty && sizeOf(pty),
          timeoutMs: timeoutMs === undefined ? undefined : Math.max(1, timeoutMs),
          // The SDKs run everything through bash, which not every image has.
          fallbackProgram: cmd === "/bin/bash" ? "/bin/sh" : undefined,
          label: JSON.stringify({ version: 1, config: { cmd, args, envs, cwd }, tag, terminal } satisfies Label),
        })
        .catch((error) => {
          throw error instanceof GuestError && error.code === "ENOENT" ? invalid(error.message) : error;
        });
      terminals.note(guest, process.pid, terminal);
      // Arguments and variables may be secrets.
      const fields = { source: "envd", pid: `${process.pid}`, program: cmd.slice(0, LOGGED_PROGRAM_LENGTH) };
      sandboxes.log(call.sandboxId, { message: "A command started", fields });
      return eventsOf(call, process, (exit) => {
        sandboxes.log(call.sandboxId, { message: `A command ended with ${endOf(exit).status}`, fields });
        if (exit.timedOut) throw new ConnectError("The command timed out.", Code.DeadlineExceeded);
      });
    },

    async connect(request, call) {
      const { guest } = call;
      const pid = await pidOf(guest, request.process);
      return eventsOf(call, await guest.processes.attach(pid));
    },

    async update({ process, pty }, call) {
      const { guest } = call;
      const pid = await pidOf(guest, process);
      if (!pty) return {};
      await terminals.require(guest, pid, true);
      await guest.processes.resize(pid, sizeOf(pty));
      return {};
    },

    async sendInput({ process, input }, call) {
      await send(call, await pidOf(call.guest, process), input);
      return {};
    },

    async streamInput(requests, call) {
      let pid: number | undefined;
      for await (const { event } of requests) {
        if (event.case === "start") pid = await pidOf(call.guest, event.value.process);
        if (event.case !== "data") continue;
        if (pid === undefined) throw invalid("start must come before data.");
        await send(call, pid, event.value.input);
      }
      return {};
    },

    async sendSignal({ process, signal }, call) {
      const { guest } = call;
      if (signal !== Signal.SIGKILL && signal !== Signal.SIGTERM) {
        throw invalid("signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM.");
      }
      await guest.processes.signal(await pidOf(guest, process), signal);
      return {};
    },

    async closeStdin({ process }, call) {
      const { guest } = call;
      const pid = await pidOf(guest, process);
      await terminals.require(guest, pid, false);
      await guest.processes.closeInput(pid);
      return {};
    },
  };
}
