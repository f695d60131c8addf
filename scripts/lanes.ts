import { spawn } from "node:child_process";
import { once } from "node:events";

export interface Part {
  readonly name: string;
  /** For the shell. */
  readonly command: string;
  /** With this, it is skipped if the deadline leaves it less. */
  readonly needsSeconds?: number;
}

export interface Outcome {
  readonly name: string;
  readonly result: "ok" | "FAILED" | "SKIPPED";
  readonly seconds: number;
}

type Write = (text: string) => void;

async function runPart({ name, command }: Part, write: Write): Promise<Outcome> {
  const start = performance.now();
  write(`\n== ${name}: ${command}\n`);
  const child = spawn(command, { shell: true, stdio: ["ignore", "pipe", "pipe"] });
  for (const stream of [child.stdout, child.stderr]) stream.setEncoding("utf8").on("data", write);
  const [status] = await once(child, "close");
  return { name, result: status === 0 ? "ok" : "FAILED", seconds: Math.round((performance.now() - start) / 1000) };
}

/**
 * Runs two lists of parts side by side, each in order. The output of `front` is written as it comes, and that of a part
 * of `back` whole, between two of those. A failure stops nothing, so that one run shows them all.
 */
export async function runLanes(
  { front, back }: Record<"front" | "back", readonly Part[]>,
  write: Write,
  { signal, deadline = Number.POSITIVE_INFINITY }: { signal?: AbortSignal; deadline?: number } = {},
): Promise<Outcome[]> {
  const outcomes: Outcome[] = [];
  const held: string[] = [];
  const release = (): void => write(held.splice(0).join(""));
  const runLane = async (parts: readonly Part[], run: (part: Part) => Promise<Outcome>): Promise<void> => {
    for (const part of parts) {
      const { name, needsSeconds } = part;
      const isLate = needsSeconds !== undefined && Date.now() + 1000 * needsSeconds > deadline;
      if (signal?.aborted) outcomes.push({ name, result: "FAILED", seconds: 0 });
      else outcomes.push(isLate ? { name, result: "SKIPPED", seconds: 0 } : await run(part));
    }
  };
  await Promise.all([
    runLane(front, (part) => runPart(part, write).finally(release)),
    runLane(back, (part) => {
      const pieces: string[] = [];
      return runPart(part, (text) => pieces.push(text)).finally(() => held.push(pieces.join("")));
    }),
  ]);
  release();
  return outcomes;
}
