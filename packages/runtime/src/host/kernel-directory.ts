import { existsSync } from "node:fs";
import { join } from "node:path";
import { RuntimeError } from "../errors.ts";

export function checkKernelDirectory(directory: string): string {
  for (const name of ["vmlinux", "modules/modules.dep"]) {
    if (existsSync(join(directory, name))) continue;
    throw new RuntimeError(
      "HOST_UNFIT",
      `The kernel directory ${directory} has no ${name}. It needs an uncompressed vmlinux, and modules/ after depmod.`,
    );
  }
  return directory;
}
