// Sends a request to a node, and on to others for as long as that is safe and may help.
import { setTimeout as sleep } from "node:timers/promises";
import { HttpError, MOVED_HEADER, REFUSED_HEADER } from "@varve/e2b-api/internal";
import { codeOf } from "@varve/runtime/internal";
import { type Exchange, type Whole, wholeOf } from "./exchange.ts";
import type { Fleet } from "./fleet.ts";
import { type Answer, NoAnswer, type Upstream } from "./upstream.ts";

const FAILED_NODES_MAX = 4;
const MOVES_MAX = 12;
const MOVE_WAIT_MS = 25;

export type RepeatReason = "moved" | "refused" | "unreachable";

/** Gives the node to try, and fails if there is none. `isRepeat` says that what is remembered may be wrong. */
export type Choose = (failed: ReadonlySet<string>, isRepeat: boolean) => Promise<Upstream> | Upstream;

export interface Plan {
  readonly choose: Choose;
  /** Whether a node's refusal leaves nothing behind, also if the request is not idempotent. */
  readonly refusalIsClean?: boolean;
}

/** What the last node said, when no other could do better. */
export class Refusal extends Error {
  readonly whole: Whole;

  constructor(whole: Whole) {
    super("Every node refused.");
    this.whole = whole;
  }
}

const unreachable = ({ message }: NoAnswer): HttpError =>
  new HttpError(503, `${message} Try again shortly.`, "NODE_UNREACHABLE");

const uncertain = ({ message }: NoAnswer): HttpError =>
  new HttpError(503, `${message} The request may or may not have taken effect.`, "NODE_FAILED");

export async function deliver(
  exchange: Exchange,
  { choose, refusalIsClean = false }: Plan,
  fleet: Fleet,
  onRepeat: (reason: RepeatReason) => void,
): Promise<Answer> {
  const failed = new Set<string>();
  let named: Upstream | undefined;
  let failure: Error | undefined;
  let [moves, lacksEtcd, mayBeStale] = [0, false, true];
  for (let isRepeat = false; ; isRepeat = true) {
    let node: Upstream;
    try {
      node = named ?? (await choose(failed, isRepeat));
    } catch (error) {
      throw failure && (codeOf(error) || error instanceof HttpError) ? failure : error;
    }
    named = undefined;
    exchange.checkClientWaits();
    let answer: Answer;
    try {
      answer = await node.send(exchange);
    } catch (error) {
      exchange.checkClientWaits();
      if (!(error instanceof NoAnswer)) throw error;
      exchange.withdraw();
      if (error.wasSent && !exchange.isIdempotent) throw uncertain(error);
      // A node that restarted has closed its idle connections, and is worth a second try.
      if (error.wasIdle && mayBeStale) mayBeStale = false;
      else failed.add(node.id);
      failure = failure instanceof Refusal ? failure : unreachable(error);
      if (!exchange.body.canRepeat || failed.size >= FAILED_NODES_MAX) throw failure;
      onRepeat("unreachable");
      continue;
    }

    const { [MOVED_HEADER]: moved, [REFUSED_HEADER]: refused } = answer.reply.headers;
    if (moved === undefined && (refused === undefined || !(refusalIsClean || exchange.isIdempotent))) return answer;
    exchange.body.hold();
    const whole = await wholeOf(answer).catch(() => undefined);
    exchange.withdraw();
    if (moved === undefined) {
      failed.add(node.id);
      failure = whole ? new Refusal(whole) : unreachable(new NoAnswer(node, "its answer was cut short"));
      // One node may be cut off from etcd. If two are, it is down.
      const isHopeless = lacksEtcd && refused === "CLUSTER_UNAVAILABLE";
      lacksEtcd ||= refused === "CLUSTER_UNAVAILABLE";
      if (isHopeless || !exchange.body.canRepeat || failed.size >= FAILED_NODES_MAX) throw failure;
      onRepeat("refused");
      continue;
    }
    if (!exchange.body.canRepeat || ++moves > MOVES_MAX) {
      const message = "What the request is for is moving to another node, and nothing was done. Try again.";
      throw new HttpError(503, message, "NODE_UNREACHABLE");
    }
    onRepeat("moved");
    if (failure && failed.has(`${moved}`)) throw failure;
    if (moves > 1) await sleep(MOVE_WAIT_MS * moves);
    named = moved === "unknown" ? undefined : await fleet.find(`${moved}`);
  }
}
