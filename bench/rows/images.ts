import { mkdtempDisposable } from "node:fs/promises";
import { join } from "node:path";
import { run } from "../../packages/oci-lazy/test/support/programs.ts";
import { type CataloguePass, prepareCatalogue } from "../images/catalogue.ts";
import { prepareLazyStart } from "../images/lazy-start.ts";
import { realImage } from "../images/real-image.ts";
import { elapsedMs, type Row } from "../row.ts";

const VARVE = join(import.meta.dirname, "..", "..", "bin", "varve");
const MIB = 2 ** 20;

export const rows: Row[] = [
  {
    id: "lazy-open",
    unit: "ms",
    rounds: 3,
    async prepare(context) {
      const image = await prepareLazyStart(context);
      return { value: async () => (await image.start()).ms, baseline: image.pullMs };
    },
  },
  {
    id: "lazy-bytes",
    unit: "MiB",
    rounds: 3,
    async prepare(context) {
      const image = await prepareLazyStart(context);
      return { value: async () => (await image.start()).bytes / MIB, baseline: () => image.compressedBytes / MIB };
    },
  },
  {
    id: "convert",
    unit: "ms",
    rounds: 3,
    async prepare(context) {
      const image = `${await realImage(context)}:bench`;
      const timed = (work: (directory: string) => Promise<unknown>) => async (): Promise<number> => {
        await using scratch = await mkdtempDisposable(join(context.directory, "round-"));
        return await elapsedMs(() => work(scratch.path));
      };
      return {
        value: timed((directory) => run(VARVE, ["image", "convert", `oci:${image}`, `oci:${directory}:bench`])),
        baseline: timed(async (directory) => {
          await run("umoci", ["unpack", "--image", image, join(directory, "bundle")]);
          await run("mke2fs", [
            "-q",
            "-t",
            "ext4",
            "-d",
            join(directory, "bundle/rootfs"),
            join(directory, "disk"),
            "64G",
          ]);
        }),
      };
    },
  },
  {
    id: "catalogue-disk",
    unit: "MiB",
    rounds: 1,
    async prepare(context) {
      const { limitBytes, pass } = await prepareCatalogue(context);
      return { value: async () => (await pass()).peakCacheBytes / MIB, baseline: () => limitBytes / MIB };
    },
  },
  {
    id: "catalogue-memory",
    unit: "MiB",
    rounds: 3,
    async prepare(context) {
      const { pass } = await prepareCatalogue(context);
      // Both sides of a round come from one pass, which whichever is asked first makes.
      const passes: CataloguePass[] = [];
      const side =
        (figure: keyof CataloguePass, round = 0) =>
        async (): Promise<number> => {
          passes[round] ??= await pass();
          return passes[round++][figure] / MIB;
        };
      return { value: side("residentAfterAll"), baseline: side("residentAfterTenth") };
    },
  },
];
