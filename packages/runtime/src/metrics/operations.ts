import { codeOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { Histogram, type Registry } from "prom-client";
import { GuestError } from "../guest/index.ts";

const SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60];
const OPERATIONS = ["create", "create_cold", "pause", "resume", "snapshot", "fork", "fork_child"] as const;
const OUTCOMES = ["ok", "refused", "full", "failed"] as const;
/** The caller's own doing, and no fault of the node. */
const REFUSALS =
  /^(BAD_REQUEST|CONFLICT|FORBIDDEN|QUOTA_EXCEEDED|SHUTTING_DOWN|ABORT_ERR|IMAGE_(?!LOCAL).*|SANDBOX_.*|(SNAPSHOT_)?NOT_FOUND|SNAPSHOT_INCOMPATIBLE)$/;

type Operation = (typeof OPERATIONS)[number];

/** docs/operations.md says what each covers. */
type Stage =
  | "template"
  | "quota"
  | "admission"
  | "queue"
  | "devices"
  | "network"
  | "vmm"
  | "agent"
  | "wake"
  | "record"
  | "freeze"
  | "stop"
  | "disk"
  | "memory"
  | "children";

export const idOf = ({ id }: { readonly id: string }): string => id;

/** Times one stage of an operation. Stages may overlap. */
export type StageTimer = <T>(stage: Stage, work: () => Promise<T>) => Promise<T>;

/** For work that no caller waits for, such as a pool's or a build's. */
export const untimed: StageTimer = (_stage, work) => work();

function outcomeOf(error: unknown): (typeof OUTCOMES)[number] {
  if (error instanceof SuppressedError) return outcomeOf(error.suppressed);
  const code = codeOf(error) ?? "";
  if (code === "NODE_FULL") return "full";
  // A signal's reason is the caller's own, such as that its client has left.
  const isCallers = error instanceof Error && "statusCode" in error && Number(error.statusCode) < 500;
  // An errno comes from the image or from the sandbox's own state.
  const isGuests = error instanceof GuestError && !code.startsWith("GUEST_");
  return isCallers || isGuests || REFUSALS.test(code) ? "refused" : "failed";
}

/** How long sandboxes' operations take, whole and by stage. */
export class OperationMetrics {
  readonly #operations: Histogram<"operation" | "outcome">;
  readonly #stages: Histogram<"operation" | "stage">;
  readonly #logger: Logger;

  constructor(registry: Registry, logger: Logger) {
    const shared = { buckets: SECONDS, registers: [registry] };
    this.#logger = logger;
    this.#operations = new Histogram({
      name: "varve_operation_seconds",
      help: "Time of an operation on a sandbox",
      labelNames: ["operation", "outcome"],
      ...shared,
    });
    this.#stages = new Histogram({
      name: "varve_stage_seconds",
      help: "Time of a stage of an operation. Stages may overlap",
      labelNames: ["operation", "stage"],
      ...shared,
    });
    // A series that begins at 1 has no increase, so an alert would miss the first failure.
    for (const operation of OPERATIONS) for (const outcome of OUTCOMES) this.#operations.zero({ operation, outcome });
  }

  /** `subject` is the sandbox's ID, or for one that is being made, how to read that from the result. */
  async time<T>(
    operation: Operation,
    subject: string | ((result: T) => string),
    work: (timed: StageTimer) => Promise<T>,
  ): Promise<T> {
    let sandboxId = typeof subject === "string" ? subject : undefined;
    const stagesMs: Partial<Record<Stage, number>> = {};
    const timed: StageTimer = async (stage, run) => {
      const end = this.#stages.startTimer({ operation, stage });
      try {
        return await run();
      } finally {
        stagesMs[stage] = Math.round(1e4 * end()) / 10;
      }
    };
    const end = this.#operations.startTimer({ operation });
    let outcome: (typeof OUTCOMES)[number] = "ok";
    try {
      const result = await work(timed);
      if (typeof subject !== "string") sandboxId = subject(result);
      return result;
    } catch (error) {
      outcome = outcomeOf(error);
      throw error;
    } finally {
      const ms = Math.round(1e4 * end({ outcome })) / 10;
      this.#logger.debug({ sandboxId, operation, outcome, ms, stagesMs }, "An operation ended");
    }
  }
}
