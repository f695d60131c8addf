import type { IncomingMessage } from "node:http";
import { PEER_PATH } from "@varve/oci-lazy";
import { pino } from "pino";
import { expect, onTestFinished, test, vi } from "vitest";
import type { Etcd } from "../src/etcd/etcd.ts";
import { type Handlers, NodeFront } from "../src/node/front.ts";
import { now, Permit } from "../src/node/permit.ts";
import { Seat } from "../src/node/seat.ts";

/** `route` is `METHOD /path`, at a node that has no etcd. */
function passes(route: string, to: "api" | "guest", mayAnswer: boolean): boolean {
  const [method, url] = route.split(" ");
  const front = new NodeFront({
    seat: new Seat({} as Etcd, "a"),
    logger: pino({ enabled: false }),
    handlers: {} as Handlers,
    peers: { handle: () => false },
    isToken: () => false,
    mayAnswer: () => mayAnswer,
  });
  try {
    front.check({ method, url, headers: {} } as IncomingMessage, { control: to === "api" });
    return true;
  } catch (error) {
    expect(error).toMatchObject({ code: "CLUSTER_UNAVAILABLE" });
    return false;
  }
}

test.for([
  ["GET /v2/sandboxes", "api", true, false],
  ["POST /sandboxes/s/timeout", "api", true, false],
  ["POST /v2/sandboxes/s/connect", "api", true, false],
  ["POST /sandboxes/s/pause", "api", false, false],
  ["POST /files", "guest", true, false],
  [`POST ${PEER_PATH}`, "api", true, true],
  [`POST ${PEER_PATH}`, "guest", true, false],
] as const)("%s to the %s passes without etcd: %s, and behind a fence: %s", ([route, to, ...expected]) => {
  expect([passes(route, to, true), passes(route, to, false)]).toEqual(expected);
});

test("a permit counts from the question, and runs out though one clock stands still", () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const [permit, early] = [new Permit(10_000), now()];
  expect(permit.leftMs).toBe(0);
  vi.advanceTimersByTime(1000);
  const askedAt = now();
  vi.advanceTimersByTime(4000);
  for (const moment of [askedAt, early]) permit.extend(moment);
  expect(permit.leftMs).toBe(6000);
  vi.setSystemTime(Date.now() - 60_000);
  expect(permit.leftMs).toBe(6000);
  vi.setSystemTime(Date.now() + 120_000);
  expect(permit.leftMs).toBe(0);
});
