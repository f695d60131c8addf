import { mkdtempSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pino } from "pino";
import { afterEach, beforeEach, expect, test } from "vitest";
import { type LogEntry, SandboxLogs } from "../src/store/logs.ts";

const logger = pino({ enabled: false });
const event = (message: string, at = 1): LogEntry => ({ at, level: "info", message, fields: {} });
const line = (message: string, at = 1): LogEntry => ({ ...event(message, at), fields: { source: "console" } });
const messagesOf = (logs: SandboxLogs, id: string): string[] => logs.entries(id).map(({ message }) => message);

let directory: string;
let path: string;
beforeEach(() => {
  directory = mkdtempSync(join(tmpdir(), "varve-logs-"));
  path = join(directory, "logs.sqlite");
});
afterEach(() => rmSync(directory, { recursive: true }));

test("a flood of output leaves the events, and the next server goes on with later times", () => {
  {
    using logs = new SandboxLogs(path, logger);
    logs.append("a", event("created"));
    for (let count = 0; count < 2000; count++) logs.append("a", line(`${count}`));
    logs.append("b", event("created"));
    logs.forget("b");
  }
  using logs = new SandboxLogs(path, logger);
  logs.append("a", event("adopted"));
  const messages = messagesOf(logs, "a");
  expect([messages.length, messages[0], messages[1], messages.at(-1)]).toEqual([802, "created", "1200", "adopted"]);
  expect(new Set(logs.entries("a").map(({ at }) => at)).size).toBe(802);
  expect(logs.ids()).toEqual(["a"]);
});

test("at the limit of all logs, the one written longest ago goes", () => {
  {
    using logs = new SandboxLogs(path, logger, 2 ** 20);
    for (let id = 0; id < 40; id++) {
      for (let count = 0; count < 200; count++) logs.append(`${id}`, line("x".repeat(500), 1000 * id));
      expect(logs.entries(`${id}`)).toHaveLength(200);
    }
    expect(logs.entries("0")).toEqual([]);
    expect(logs.entries("37")).toHaveLength(200);
  }
  expect(statSync(path).size).toBeLessThan(1.25 * 2 ** 20);
});

test("a file that is damaged is begun anew, and one that cannot be made costs only lasting", () => {
  writeFileSync(path, "no database ".repeat(1000));
  for (const place of [path, join(directory, "missing", "logs.sqlite")]) {
    using logs = new SandboxLogs(place, logger);
    logs.append("a", event("created"));
    expect(messagesOf(logs, "a")).toEqual(["created"]);
  }
  using logs = new SandboxLogs(path, logger);
  expect(messagesOf(logs, "a")).toEqual(["created"]);
});

test("a tail that is inherited twice is there once", () => {
  using first = new SandboxLogs(path, logger);
  using second = new SandboxLogs(":memory:", logger);
  first.append("a", event("created"));
  for (let count = 0; count < 100; count++) first.append("a", line(`${count}`));
  second.inherit("a", first.tail("a"));
  second.inherit("a", first.tail("a"));
  expect(messagesOf(second, "a")).toEqual(["created", ...Array.from({ length: 20 }, (_, index) => `${80 + index}`)]);
});
