// The interpreter's server was started by its template, and so lacks the variables that a sandbox was created with.
import { Batch } from "../guest/batch.ts";
import type { Channel } from "../guest/channel.ts";
import type { ProcessDefaults } from "../guest/defaults.ts";
import { O, O_SAFE, SYS } from "../guest/linux.ts";

export const INTERPRETER_PORT = 49999;

/** The server makes the directory, so no other guest gets the file. */
const PATH = "/run/varve/interpreter/environment-1.json";
const NEW_PATH = `${PATH}.new`;

/** Gives what a connection to `port` has to wait for. It writes the variables only when they have changed. */
export function environmentSharer(channel: Channel, defaults: ProcessDefaults): (port: number) => Promise<void> {
  let shared: { env: ProcessDefaults["env"]; succeeded: Promise<boolean> } | undefined;
  const write = async (text: Buffer): Promise<boolean> => {
    const batch = new Batch();
    const anyhow = { tolerate: "any" } as const;
    const flags = O_SAFE | O.WRONLY | O.CREAT;
    const fd = batch.call(SYS.open, [NEW_PATH, flags, 0o600], { opens: "for-batch", ...anyhow });
    batch.call(SYS.write, [fd, text, text.length], anyhow);
    batch.call(SYS.ftruncate, [fd, text.length], anyhow);
    const renamed = batch.call(SYS.rename, [NEW_PATH, PATH], anyhow);
    return (await channel.run(batch)).succeeded(renamed);
  };
  return async (port) => {
    if (port !== INTERPRETER_PORT) return;
    const { env } = defaults;
    if (shared?.env !== env) shared = { env, succeeded: write(Buffer.from(JSON.stringify(env))) };
    if (!(await shared.succeeded)) shared = undefined;
  };
}
