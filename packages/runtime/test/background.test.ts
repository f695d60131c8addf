import { pino } from "pino";
import { expect, test, vi } from "vitest";
import { Background } from "../src/async/background.ts";

const refuse = (): never => {
  throw new Error("full");
};

test("a commit that is insisted on is repeated until it succeeds, and no more", async () => {
  const commit = vi.fn().mockImplementationOnce(refuse).mockImplementationOnce(refuse);
  {
    await using background = new Background(pino({ enabled: false }));
    background.insist("commit", commit);
    await vi.waitFor(() => expect(commit).toHaveReturned(), { timeout: 60_000 });
  }
  expect(commit).toHaveBeenCalledTimes(3);
});

test("disposal gives such a commit a last try, whose failure stops nothing", async () => {
  const [late, hopeless] = [vi.fn(refuse as () => void), vi.fn(refuse)];
  {
    await using background = new Background(pino({ enabled: false }));
    background.insist("commit", hopeless);
    background.insist("commit", late);
    late.mockImplementation(() => {});
  }
  expect(late).toHaveReturnedTimes(1);
});
