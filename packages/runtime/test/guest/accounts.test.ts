import { describe, expect, test } from "vitest";
import { AccountTable } from "../../src/guest/accounts.ts";
import { environmentOf, resolvePath } from "../../src/guest/defaults.ts";

const PASSWD =
  "# a comment\r\nroot:x:0:0::/root:/bin/sh\r\n\nbroken\nuser:x:1000:1000::/home/user:/bin/sh\n7up:x:7:8:::";
const GROUP = "user:x:1000:\nsudo:x:27:other,user\nstaff:x:50:username\n";
const table = new AccountTable(PASSWD, GROUP);

describe("a user's spelling", () => {
  test.each([
    ["", { name: "user", uid: 1000, gid: 1000, groups: [1000, 27], home: "/home/user" }],
    ["1000", { name: "user", uid: 1000, gid: 1000, groups: [1000, 27], home: "/home/user" }],
    ["user:staff", { name: "user", uid: 1000, gid: 50, groups: [50], home: "/home/user" }],
    ["7up", { name: "7up", uid: 7, gid: 8, groups: [8], home: "/" }],
    ["4000000000", { name: "4000000000", uid: 4000000000, gid: 0, groups: [0], home: "/" }],
    ["12:34", { name: "12", uid: 12, gid: 34, groups: [34], home: "/" }],
  ])("'%s'", (spelling, account) => {
    expect(table.resolve(spelling)).toEqual(account);
  });

  test.each(["nobody", "broken", "-1", "4294967295", "user:nothing"])("'%s' is unknown", (spelling) => {
    expect(() => table.resolve(spelling)).toThrow(expect.objectContaining({ code: "UNKNOWN_USER" }));
  });

  test("an image with no accounts still has root", () => {
    const empty = new AccountTable("", "");
    for (const spelling of ["", "root", "0", "root:root"])
      expect(empty.resolve(spelling)).toMatchObject({ uid: 0, gid: 0 });
    expect([empty.userName(0), empty.userName(5), empty.groupName(6)]).toEqual(["root", "5", "6"]);
  });
});

test.each([
  ["", "/app"],
  ["~", "/home/user"],
  ["~/a/", "/home/user/a"],
  ["~a", "/home/user/~a"],
  ["a/../../b", "/home/b"],
  ["//etc/./x", "/etc/x"],
])("the path '%s' is %s", (path, resolved) => {
  expect(resolvePath(path, table.resolve(""), { env: {}, user: "", workingDir: "app" })).toBe(resolved);
});

test("a command's variables win over the image's, and those over the user's", () => {
  const defaults = { env: { HOME: "/data", PATH: "/opt/bin", A: "image" }, user: "", workingDir: "" };
  expect(environmentOf(table.resolve(""), defaults, { A: "command" })).toEqual({
    ...{ HOME: "/data", USER: "user", LOGNAME: "user", A: "command" },
    ...{ PATH: "/opt/bin", VARVE_PATH: "/opt/bin" },
  });
  expect(() => environmentOf(table.resolve(""), defaults, { "A=B": "" })).toThrow("'A=B' cannot name");
});
