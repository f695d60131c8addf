import { mkdirSync, mkdtempSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { credentialsFile, findCredentials, readCredentials, writeCredentials } from "../src/credentials.ts";

const SAVED = { url: new URL("https://varve.test:8443"), key: "e2b_secret" };
let home: string;

beforeEach(() => {
  home = mkdtempSync(join(tmpdir(), "varve-credentials-"));
  for (const name of ["VARVE_URL", "VARVE_API_KEY", "VARVE_CA_FILE", "VARVE_TEAM"]) vi.stubEnv(name, undefined);
  vi.stubEnv("XDG_CONFIG_HOME", home).stubEnv("VARVE_DATA_DIR", home);
});
afterEach(() => {
  vi.unstubAllEnvs();
  rmSync(home, { recursive: true });
});

function type(content: string | Buffer): void {
  mkdirSync(dirname(credentialsFile()));
  writeFileSync(credentialsFile(), content);
}

test.each(["e2b_00", 'a"b#c', "a\\nb", "it's"])(
  "the key %s comes back, from a file that is its owner's alone",
  (key) => {
    const credentials = { ...SAVED, key, caFile: "/my files/é.pem", team: "red" };
    writeCredentials(credentials);
    expect(readCredentials()).toEqual(credentials);
    expect(statSync(credentialsFile()).mode & 0o777).toBe(0o600);
  },
);

test.each([
  '\ufeffurl = "https://varve.test:8443"\r\napi_key = "e2b_secret"\r\n',
  "# mine\n\n  API_KEY=e2b_secret  # rotated\n\tURL\t=\u00a0'https://varve.test:8443/'",
])("a file that was typed as %j is read", (content) => {
  type(content);
  expect(readCredentials()).toEqual(SAVED);
});

test.each([
  ["e2b_secret\n", "Line 1"],
  ["url = a\napikey = e2b_secret\n", "Line 2"],
  ["url = a\napi_key = e2b_secret\nurl = b\n", "Line 3"],
  ["url = a\n", "needs both"],
  ["url = ftp://a\napi_key = e2b_secret\n", "must be a URL"],
  ["url = a\napi_key = “e2b_secret”\n", "printable ASCII"],
  [Buffer.from("\ufeffurl = a\napi_key = e2b_secret\n", "utf16le"), "UTF-8"],
])("%j is refused, without its key being shown", (content, words) => {
  type(content);
  expect(readCredentials).toThrow(words);
  expect(readCredentials).not.toThrow("secret");
});

test("the environment comes first, and a stored key goes to its own server only", () => {
  writeFileSync(join(home, "api-key"), "e2b_local\n");
  expect(findCredentials().key).toBe("e2b_local");
  writeCredentials(SAVED);
  expect(findCredentials()).toEqual(SAVED);
  for (const url of ["https://other.test:8443", "http://varve.test:8443"]) {
    vi.stubEnv("VARVE_URL", url);
    expect(findCredentials).toThrow(`There is no key for ${url}`);
  }
  vi.stubEnv("VARVE_API_KEY", "e2b_given");
  expect(findCredentials()).toEqual({ url: new URL("http://varve.test:8443"), key: "e2b_given" });
});
