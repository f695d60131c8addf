import { once } from "node:events";
import { type IncomingMessage, request } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { connect as connectTls } from "node:tls";
import { Code, ConnectError, type EnvdClient, exitCodeOf } from "@varve/e2b-api/envd-client";
import type { Container, Probe } from "../pod/schema.ts";
import { portOf } from "../pod/spec.ts";

async function exec(
  envd: EnvdClient,
  [cmd, ...args]: string[],
  timeoutMs: number,
  signal: AbortSignal,
): Promise<boolean> {
  for await (const { event } of envd.processes.start({ process: { cmd, args }, stdin: false }, { timeoutMs, signal }))
    if (event?.event.case === "end") return exitCodeOf(event.event.value) === 0;
  return false;
}

async function knock(envd: EnvdClient, port: number, http: Probe["httpGet"], signal: AbortSignal): Promise<boolean> {
  const tunnel = (await envd.openTunnel(port)).on("error", () => {});
  using _closing = { [Symbol.dispose]: () => void tunnel.destroy() };
  if (!http) return true;
  // Kubernetes checks no certificate either.
  const socket = http.scheme === "HTTPS" ? connectTls({ socket: tunnel, rejectUnauthorized: false }) : tunnel;
  const given = Object.fromEntries(http.httpHeaders.map(({ name, value }) => [name.toLowerCase(), value]));
  const headers = { host: `localhost:${port}`, "user-agent": "kube-probe/varve", accept: "*/*", ...given };
  const path = http.path.replace(/^\/?/, "/").replace(/[^!-~]+/g, encodeURI);
  const sent = request({ path, headers, signal, createConnection: () => socket }).on("error", () => {});
  const [{ statusCode = 0 }] = (await once(sent.end(), "response")) as [IncomingMessage];
  return statusCode >= 200 && statusCode < 400;
}

/** Undefined if Varve could not be asked, which is no fault of the container's. */
async function check(
  envd: EnvdClient,
  container: Container,
  probe: Probe,
  stop: AbortSignal,
): Promise<boolean | undefined> {
  const timeoutMs = 1000 * probe.timeoutSeconds;
  const signal = AbortSignal.any([stop, AbortSignal.timeout(timeoutMs)]);
  const port = portOf(container, (probe.httpGet ?? probe.tcpSocket)?.port ?? 0) ?? 0;
  const outcome = probe.exec
    ? exec(envd, probe.exec.command, timeoutMs, signal)
    : knock(envd, port, probe.httpGet, signal);
  return Promise.race([outcome, once(signal, "abort").then(() => false)]).catch((error) =>
    error instanceof ConnectError && error.code === Code.Unavailable ? undefined : false,
  );
}

/** Says whether the probe passes, each time that it has reached a threshold. It throws when `signal` aborts. */
export async function* verdictsOf(
  envd: EnvdClient,
  container: Container,
  probe: Probe,
  startedAt: number,
  signal: AbortSignal,
): AsyncGenerator<boolean> {
  await sleep(Math.max(0, startedAt + 1000 * probe.initialDelaySeconds - Date.now()), undefined, { signal });
  for (let streak = { passes: false, length: 0 }; ; await sleep(1000 * probe.periodSeconds, undefined, { signal })) {
    const passes = await check(envd, container, probe, signal);
    signal.throwIfAborted();
    if (passes === undefined) continue;
    streak = { passes, length: passes === streak.passes ? streak.length + 1 : 1 };
    if (streak.length >= (passes ? probe.successThreshold : probe.failureThreshold)) yield passes;
  }
}
