import { expect, test } from "vitest";
import type { Channel } from "../../src/guest/channel.ts";
import { systemError } from "../../src/guest/errors.ts";
import { ERRNO } from "../../src/guest/linux.ts";
import { unmount } from "../../src/guest/mounts.ts";

function busyFor(tries: number): Channel {
  let left = tries;
  const run = async () => {
    const errno = left-- > 0 ? ERRNO.EBUSY : 0;
    const value = (): number => {
      if (errno) throw systemError(errno, "/data");
      return 0;
    };
    return { errno: () => errno, value };
  };
  return { run } as unknown as Channel;
}

test("an unmount waits for a file that is just being closed, but not for one that stays open", async () => {
  await expect(unmount(busyFor(2), "/data", { lazy: false })).resolves.toBeUndefined();
  await expect(unmount(busyFor(1000), "/data", { lazy: false })).rejects.toMatchObject({ code: "EBUSY" });
});
