// One file, so that the control plane and the server start once.
import { afterAll, beforeAll, describe } from "vitest";
import { whyNoKubernetes } from "../../../test/support/kube.ts";
import { chartTests } from "./suites/chart.ts";
import { claimTests } from "./suites/claims.ts";
import { discoveryTests } from "./suites/discovery.ts";
import { extensionTests } from "./suites/extensions.ts";
import { recoveryTests } from "./suites/recovery.ts";
import { sandboxTests } from "./suites/sandboxes.ts";
import { World } from "./support/world.ts";

const missing = whyNoKubernetes();

describe.skipIf(missing)(missing ?? "on a real control plane", () => {
  const world = new World();
  beforeAll(() => world.start());
  afterAll(() => world[Symbol.asyncDispose]());

  describe("pools and claims", () => claimTests(world));
  describe("varve.dev", () => extensionTests(world));
  describe("the chart", () => chartTests(world));
  describe("the scheduler's discovery", () => discoveryTests(world));
  describe("sandboxes", () => sandboxTests(world));
  describe("recovery", () => recoveryTests(world));
});
