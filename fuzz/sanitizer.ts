import { execFileSync } from "node:child_process";
import { join } from "node:path";

const NATIVE = join(import.meta.dirname, "../packages/native");
const BUILD = "build/sanitized";

/** Builds the addon with AddressSanitizer and UBSan, and gives the environment in which Node loads that build. */
export function sanitizedEnvironment(): NodeJS.ProcessEnv {
  execFileSync("make", ["--silent", `BUILD=${BUILD}`, "SANITIZE=1", `${BUILD}/varve.node`], {
    cwd: NATIVE,
    stdio: "inherit",
  });
  const library = (name: string): string =>
    execFileSync("cc", [`-print-file-name=${name}`], { encoding: "utf8" }).trim();
  return {
    ...process.env,
    VARVE_NATIVE_ADDON: join(NATIVE, BUILD, "varve.node"),
    LD_PRELOAD: library("libasan.so"),
    // Node frees little when it exits, and the addon handles SIGBUS itself.
    ASAN_OPTIONS: "detect_leaks=0:handle_sigbus=0:allocator_may_return_null=1",
  };
}
