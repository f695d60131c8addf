import { afterAll, beforeAll, describe, test } from "vitest";
import { daemonContract } from "./contract/daemon.ts";
import { libraryContract } from "./contract/library.ts";

const runner = { test, before: beforeAll, after: afterAll };

describe("the library on FUSE", () => libraryContract(runner, "fuse"));
describe("the daemon on FUSE", () => daemonContract(runner, "fuse"));
