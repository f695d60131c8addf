import { flushCompileCache } from "node:module";
import { parentPort } from "node:worker_threads";
import { codeOf } from "@varve/native/portable";
import { failureOf } from "../../errors.ts";
import type { WorkerCall, WorkerMessage } from "../workers.ts";
import { Host, type HostOptions } from "./host.ts";

const post = (message: WorkerMessage): void => parentPort?.postMessage(message);

async function answer(host: Host, { call, serial, method, args }: WorkerCall): Promise<void> {
  try {
    const receiver = serial === undefined ? host : host.device(serial);
    post({ call, result: await Reflect.apply(Reflect.get(receiver, method), receiver, args) });
  } catch (error) {
    if (error instanceof Error && codeOf(error) === undefined) post({ problem: error.stack ?? error.message });
    post({ call, error: failureOf(error) });
  }
}

flushCompileCache();
parentPort?.once("message", (options: HostOptions) => {
  const host = new Host(options, (problem) => post({ problem }));
  parentPort?.on("message", (call: WorkerCall) => answer(host, call));
});
