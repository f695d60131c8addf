import { afterAll, describe, test } from "vitest";
import { daemonContract } from "./contract/daemon.ts";
import { libraryContract } from "./contract/library.ts";
import { memoryContract } from "./contract/memory.ts";
import { rackContract } from "./contract/rack.ts";
import { Rig } from "./support/rig.ts";

const rig = await Rig.start("fuse");
afterAll(() => rig[Symbol.asyncDispose]());

describe("the library on FUSE", () => libraryContract({ test }, "fuse"));
describe("the daemon on FUSE", () => daemonContract({ test }, "fuse", rig));
describe("memory files", () => memoryContract({ test }, rig));
describe("racks on FUSE", () => rackContract({ test }, "fuse", rig));
