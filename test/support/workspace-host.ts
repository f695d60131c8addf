// workspace-host.ts FOLDER DIRECTORY: serves one export on loopback, as a server does for its guests, and prints the port.
import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { pino } from "pino";
import { ExportServer } from "../../packages/runtime/src/workspaces/export-server.ts";

const [folder, directory] = process.argv.slice(2);
const served = { location: { directory }, subPath: "", readOnly: false };
const exported = new ExportServer(folder, served, pino({ enabled: false }));
await exported.start();
const listener = createServer((guest) => void exported.serve(guest)).listen(0, "127.0.0.1");
await once(listener, "listening");
console.log((listener.address() as AddressInfo).port);
