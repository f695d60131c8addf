import { parentPort, workerData } from "node:worker_threads";
import { codeOf, failureOf } from "../../errors.ts";
import type { WorkerCall, WorkerMessage } from "../workers.ts";
import { Host } from "./host.ts";

const post = (message: WorkerMessage): void => parentPort?.postMessage(message);
const host = new Host(workerData, (problem) => post({ problem }));

parentPort?.on("message", async ({ call, serial, method, args }: WorkerCall) => {
  try {
    const receiver = serial === undefined ? host : host.device(serial);
    post({ call, result: await Reflect.apply(Reflect.get(receiver, method), receiver, args) });
  } catch (error) {
    if (error instanceof Error && codeOf(error) === undefined) post({ problem: error.stack ?? error.message });
    post({ call, error: failureOf(error) });
  }
});
