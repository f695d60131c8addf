import { after, before, describe, test } from "node:test";
import { daemonContract } from "./contract/daemon.ts";
import { libraryContract } from "./contract/library.ts";

const runner = { test, before, after };

describe("the library on ublk", () => libraryContract(runner, "ublk"));
describe("the daemon on ublk", () => daemonContract(runner, "ublk"));
