import { createRequire } from "node:module";
import { join } from "node:path";
import { getSystemErrorMessage, getSystemErrorName } from "node:util";

function load(): unknown {
  const path = process.env.VARVE_NATIVE_ADDON ?? join(import.meta.dirname, "..", "build", "varve.node");
  try {
    return createRequire(import.meta.url)(path);
  } catch (cause) {
    const reason = cause instanceof Error ? cause.message.split("\n")[0] : String(cause);
    const mend =
      "Run 'apt-get install gcc make libc6-dev liburing-dev libzstd-dev liblz4-dev libext2fs-dev', and then 'varve setup' or 'npm rebuild'.";
    throw Object.assign(new Error(`Cannot load the native addon: ${reason}. ${mend}`, { cause }), {
      code: "ADDON_MISSING",
    });
  }
}

/** Every `EXPORT` of the C files. Each wrapper module casts it to the functions of its own file. */
export const addon: unknown = load();

/** An error like those of `node:fs`, from a negated errno. */
export function systemError(errno: number, syscall: string): NodeJS.ErrnoException {
  const code = getSystemErrorName(errno);
  return Object.assign(new Error(`${code}: ${getSystemErrorMessage(errno)}, ${syscall}`), { code, errno, syscall });
}

/** Passes a system call's result on, or throws if it is a negated errno. */
export function checked(result: number, syscall: string): number {
  if (result < 0) throw systemError(result, syscall);
  return result;
}
