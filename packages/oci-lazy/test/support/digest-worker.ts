import { hash } from "node:crypto";
import { parentPort, workerData } from "node:worker_threads";
import { LinkedLayerOpener } from "../../src/worker.ts";

using opener = new LinkedLayerOpener(workerData.link);
await using source = await opener.open(workerData.location);
const bytes = Buffer.alloc(source.size);
await source.read(0, source.size, bytes, 0);
parentPort?.postMessage(`sha256:${hash("sha256", bytes)}`);
