import type { Duplex } from "node:stream";
import { z } from "zod";
import { within } from "../async/settle.ts";
import { RuntimeError } from "../errors.ts";

/** A stop waits for the disk, and so for a registry's retries. */
const ANSWER_MS = 180_000;
const LINE_CHARACTERS_MAX = 1 << 20;
const REASON_CHARACTERS_MAX = 2000;

const messageSchema = z.object({
  id: z.unknown().optional(),
  event: z.string().optional(),
  data: z.record(z.string(), z.unknown()).optional(),
  return: z.unknown().optional(),
  error: z.object({ desc: z.string() }).optional(),
});

/** A client of QEMU's control protocol. Commands are pipelined, and QEMU runs them in order. */
export class Qmp {
  onEvent: ((name: string, data?: Record<string, unknown>) => void) | undefined;
  readonly #socket: Duplex;
  readonly #pending = new Map<unknown, PromiseWithResolvers<unknown>>();
  // An answer owed to a client that died can reach the next one, so numbers do not start alike.
  #nextId = Math.floor(Math.random() * 2 ** 40);
  #unread = "";

  constructor(socket: Duplex) {
    this.#socket = socket;
    socket.setEncoding("utf8");
    socket.on("data", (text: string) => this.#receive(text));
    socket.on("error", () => {});
    socket.on("close", () => {
      for (const { reject } of this.#pending.values()) reject(closedError());
      this.#pending.clear();
    });
    this.execute("qmp_capabilities").catch(() => {});
  }

  execute(command: string, args?: object): Promise<unknown> {
    if (this.#socket.destroyed) return Promise.reject(closedError());
    const id = this.#nextId++;
    const answer = Promise.withResolvers<unknown>();
    this.#pending.set(id, answer);
    this.#socket.write(`${JSON.stringify({ execute: command, arguments: args, id })}\n`);
    return within(ANSWER_MS, answer.promise, () => new RuntimeError("VM_FAILED", `QEMU did not answer "${command}".`));
  }

  close(): void {
    this.#socket.destroy();
  }

  #receive(text: string): void {
    const lines = (this.#unread + text).split("\n");
    this.#unread = lines.pop() ?? "";
    if (this.#unread.length > LINE_CHARACTERS_MAX) this.close();
    for (const line of lines) {
      const message = parseMessage(line);
      if (message?.event) this.onEvent?.(message.event, message.data);
      const answer = this.#pending.get(message?.id);
      this.#pending.delete(message?.id);
      if (message?.error)
        answer?.reject(
          new RuntimeError("VM_FAILED", `QEMU refused: ${message.error.desc.slice(0, REASON_CHARACTERS_MAX)}`),
        );
      else answer?.resolve(message?.return);
    }
  }
}

/** A client that connects in the middle of a line sees its tail first. */
function parseMessage(line: string): z.infer<typeof messageSchema> | undefined {
  try {
    return messageSchema.parse(JSON.parse(line));
  } catch {
    return undefined;
  }
}

function closedError(): RuntimeError {
  return new RuntimeError("VM_FAILED", "QEMU has ended.");
}
