import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { expect, onTestFinished, test } from "vitest";
import { ProcessHandle, readProcessMemory } from "../src/index.ts";

async function sleeper(): Promise<{ pid: number; ended: Promise<unknown[]> }> {
  const child = spawn("sleep", ["600"], { env: { MARK: "varve", PATH: process.env.PATH } });
  onTestFinished(() => void child.kill());
  await once(child, "spawn");
  return { pid: child.pid ?? Number.NaN, ended: once(child, "exit") };
}

test("a process is signalled and awaited by its handle", async () => {
  const { pid, ended } = await sleeper();
  using handle = ProcessHandle.open(pid);
  expect(handle?.kill("SIGKILL")).toBe(true);
  await handle?.exited;
  expect(await ended).toEqual([null, "SIGKILL"]);
  expect([handle?.kill("SIGKILL"), ProcessHandle.open(pid)]).toEqual([false, undefined]);
});

test("any number of ranges of a process's memory are read, or none", async () => {
  const { pid } = await sleeper();
  await expect.poll(() => readFileSync(`/proc/${pid}/environ`, "latin1"), { timeout: 60_000 }).toMatch(/^MARK=varve/);
  const environment = Number(readFileSync(`/proc/${pid}/stat`, "latin1").split(" ")[49]);
  const ranges = Float64Array.from({ length: 2 * 3000 }, (_, i) => (i % 2 === 0 ? environment + 5 : 5));
  const target = Buffer.alloc(5 * 3000);
  expect(await readProcessMemory(pid, ranges, target)).toBe(target.length);
  expect(target.toString()).toBe("varve".repeat(3000));
  await expect(readProcessMemory(pid, ranges, target.subarray(1))).rejects.toThrow(/EOVERFLOW/);
  await expect(readProcessMemory(pid, Float64Array.of(environment, 1, 0, 1), target)).rejects.toThrow(/EFAULT/);
  await expect(readProcessMemory(pid, Float64Array.of(environment, Number.NaN), target)).rejects.toThrow(/EINVAL/);
  await expect(readProcessMemory(pid, Float64Array.of(environment), target)).rejects.toThrow(RangeError);
});
