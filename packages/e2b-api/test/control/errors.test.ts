import { GuestError } from "@varve/runtime";
import { pino } from "pino";
import { expect, test } from "vitest";
import { errorBody } from "../../src/control/errors.ts";

test.each([
  ["UNKNOWN_USER", 422],
  ["EROFS", 422],
  ["GUEST_CLOSED", 500],
] as const)("a guest's %s gives %d", (code, status) => {
  const body = errorBody(new GuestError(code, "the cause"), pino({ enabled: false }));
  expect(body).toEqual({ code: status, error_code: code, message: expect.stringContaining("the cause") });
});

test.each(["ENOSPC", "EDQUOT", "OVERLAYBD_NO_SPACE", "IMAGE_LOCAL"])(
  "the host's %s gives 507 wherever it arises",
  (code) => {
    expect(
      errorBody(Object.assign(new Error("No space left on device"), { code }), pino({ enabled: false })).code,
    ).toBe(507);
  },
);
