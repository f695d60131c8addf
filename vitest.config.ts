import { randomUUID } from "node:crypto";
import { availableParallelism } from "node:os";
import { defineConfig } from "vitest/config";
import { LongestFirst } from "./scripts/longest-first.ts";

const conditions = ["varve-source", "node"];

export default defineConfig({
  resolve: { conditions },
  ssr: { resolve: { conditions } },
  test: {
    // A server with a network changes routes and the firewall, so a test gives it one only inside a namespace.
    env: { VARVE_NETWORK: "none", VARVE_TEST_RUN: randomUUID() },
    // Generous on purpose: no test measures speed, and CI shares two cores with emulated guests.
    testTimeout: 120_000,
    hookTimeout: 300_000,
    // One for each core. Vitest would leave one idle, though most tests wait for other processes.
    maxWorkers: Math.min(8, availableParallelism()),
    maxConcurrency: Math.min(8, availableParallelism()),
    sequence: { sequencer: LongestFirst },
    projects: [
      {
        extends: true,
        test: {
          name: "unit",
          include: ["{packages/*/test,fuzz,scripts,soak}/**/*.test.ts"],
          exclude: ["**/*.{e2e,cluster,kube,lab,slow}.test.ts"],
        },
      },
      ...["e2e", "cluster", "kube", "slow"].map((name) => ({
        extends: true as const,
        test: { name, include: [`{packages/*/test,test,soak}/**/*.${name}.test.ts`] },
      })),
    ],
  },
});
