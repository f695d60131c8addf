import { mkdirSync, rmSync } from "node:fs";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pino } from "pino";
import { expect, test } from "vitest";
import { whyNoMinio } from "../../../test/support/minio.ts";
import { output } from "../../../test/support/run.ts";
import { ExportServer } from "../src/workspaces/export-server.ts";
import { discardCopies, hasCopies } from "../src/workspaces/rclone.ts";

const INODES = 100;

// rclone comes from the same place as MinIO.
test.skipIf(whyNoMinio())(
  `an export that finds no room for its cache does not start ${whyNoMinio() ?? ""}`,
  async () => {
    await using cleanup = new AsyncDisposableStack();
    const outer = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-export-"))).path;
    const [disk, directory] = [join(outer, "disk"), join(outer, "shared")];
    for (const path of [disk, directory]) mkdirSync(path);
    await output("mount", ["-t", "tmpfs", "-o", `nr_inodes=${INODES}`, "none", disk]);
    cleanup.defer(async () => void (await output("umount", ["--lazy", disk])));
    const [folder, filler] = [join(disk, "export"), join(disk, "filler")];
    const start = async (path: string): Promise<void> => {
      const served = { location: { directory }, subPath: "", readOnly: false };
      await using server = new ExportServer(path, served, pino({ enabled: false }));
      await server.start();
    };
    await start(folder);
    await discardCopies(folder);

    expect(() => {
      for (let index = 0; index < INODES; index++) mkdirSync(join(filler, `${index}`), { recursive: true });
    }).toThrow("ENOSPC");
    await expect(start(folder)).rejects.toMatchObject({ code: "STORAGE_FULL" });
    await expect(start(join(disk, "new"))).rejects.toMatchObject({ code: "STORAGE_FULL" });
    rmSync(filler, { recursive: true });
    await start(folder);
    expect(hasCopies(folder)).toBe(true);
  },
);
