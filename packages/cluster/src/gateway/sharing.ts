// Holds an answer back until every node knows what the request wrote, so that the client's next request sees it.
import { messageOf } from "@varve/runtime/internal";
import { LRUCache } from "lru-cache";
import type { Logger } from "pino";
import { type Exchange, wholeOf } from "./exchange.ts";
import { linesOf } from "./fan-out.ts";
import type { Fleet } from "./fleet.ts";
import type { Change, Match } from "./routes.ts";
import type { Answer, Upstream } from "./upstream.ts";

/** With `TELL_MS`, it is under the minute that SDKs wait. */
const PUBLISH_MS = 45_000;
const TELL_MS = 5000;
const REMEMBERED_BUILDS = 10_000;

interface Written {
  readonly id?: string;
  readonly snapshotID?: string;
  readonly names?: readonly string[];
  readonly buildID?: string;
  readonly status?: string;
}

export class Sharing {
  readonly #fleet: Fleet;
  readonly #logger: Logger;
  readonly #sharedBuilds = new LRUCache<string, true>({ max: REMEMBERED_BUILDS });

  constructor(fleet: Fleet, logger: Logger) {
    this.#fleet = fleet;
    this.#logger = logger;
  }

  async relay(exchange: Exchange, answer: Answer, change: Change, { parameters }: Match): Promise<void> {
    const share = (written: Written): Promise<void> =>
      // The request has succeeded, and the nodes catch up by themselves.
      this.#share(answer.node, change, written, parameters).catch((error) =>
        this.#logger.warn(`Other nodes may not yet see what ${answer.node.name} wrote: ${messageOf(error)}`),
      );
    if (change === "job") {
      const send = exchange.answerInLines();
      for await (const line of linesOf(answer)) {
        if (line.startsWith('{"result"')) await share(JSON.parse(line).result);
        send(line);
      }
      return void exchange.client.end();
    }
    const whole = await wholeOf(answer);
    await share(whole.body.length > 0 ? JSON.parse(whole.body.toString()) : {});
    exchange.answer(whole);
  }

  async #share(origin: Upstream, change: Change, written: Written, parameters: Match["parameters"]): Promise<void> {
    const fleet = this.#fleet;
    if (change === "key" || change === "quota") {
      const subject = change === "key" ? { key: parameters.keyID ?? written.id } : { team: parameters.teamID };
      const { state: awaited } = await fleet.call(origin, "grant", subject, TELL_MS);
      return this.#tellOthers(origin, (node) => fleet.call(node, "grant", { ...subject, awaited }, TELL_MS));
    }
    const { buildID = "", snapshotID: snapshot } = written;
    if (change === "build" && (written.status !== "ready" || this.#sharedBuilds.has(buildID))) return;
    await fleet.call(origin, "publish", { snapshot }, PUBLISH_MS);
    // A node asks the repository for an ID that it does not know, but trusts what it knows of a name.
    if (change === "snapshot" && written.names?.length === 0) return;
    await this.#tellOthers(origin, (node) => fleet.call(node, "refresh", {}, TELL_MS));
    if (change === "build") this.#sharedBuilds.set(buildID, true);
  }

  async #tellOthers(origin: Upstream, tell: (node: Upstream) => Promise<unknown>): Promise<void> {
    const fleet = this.#fleet;
    await fleet.refreshIfQuick();
    await fleet.onEach(
      tell,
      fleet.members.filter(({ id }) => id !== origin.id && fleet.isSound(id)),
    );
  }
}
