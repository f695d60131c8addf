// Against a scripted server, for faults that a real one does not have on demand.
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { expect, test } from "vitest";
import { type Outcome, run, VARVE } from "../../../test/support/run.ts";

type Answer = "hang up" | [status: number, body: object];

const page = (at: number, message: string): Answer => [
  200,
  { logs: [{ timestamp: new Date(at).toISOString(), level: "info", message, fields: {} }] },
];

async function follow(answers: Answer[]): Promise<Outcome & { cursors: (string | null)[] }> {
  const cursors: (string | null)[] = [];
  await using server = createServer((request, response) => {
    cursors.push(new URLSearchParams(request.url?.split("?")[1]).get("cursor"));
    const answer = answers.shift() ?? [404, { message: "Gone." }];
    if (answer === "hang up") response.destroy();
    else response.writeHead(answer[0]).end(JSON.stringify(answer[1]));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const env = { VARVE_URL: `http://127.0.0.1:${(server.address() as AddressInfo).port}`, VARVE_API_KEY: "key" };
  return { ...(await run(VARVE, ["logs", "--follow", "--output", "table", "a".repeat(20)], { env })), cursors };
}

test("following a log outlasts a restart of the server, and repeats nothing", async () => {
  expect(await follow([page(5, "before"), "hang up", [503, {}], page(9, "after")])).toEqual({
    status: 0,
    stdout: "1970-01-01T00:00:00.005Z  INFO   before\n1970-01-01T00:00:00.009Z  INFO   after\n",
    stderr: "Waiting for the server, which does not answer.\nThe sandbox has ended.\n",
    cursors: ["0", "6", "6", "6", "10", "10"],
  });
});

test("a refusal ends it, and what that quotes cannot steer the terminal", async () => {
  expect(await follow([page(5, "before"), [500, { message: "It said:\n\t\x1b[2J" }]])).toMatchObject({
    status: 1,
    stderr: "varve: It said:\n\t\\x1b[2J\n",
  });
});
