import { describe, expect, test } from "vitest";
import { parseImageReference } from "../src/index.ts";
import { resolveAccess } from "../src/registry/access.ts";
import { parseChallenges } from "../src/registry/challenge.ts";
import { failure } from "./support/files.ts";

const DIGEST = `sha256:${"a".repeat(64)}`;

describe("a reference", () => {
  test.each([
    ["ubuntu", "docker.io", "library/ubuntu", "latest"],
    [" python:3.12-slim\r\n", "docker.io", "library/python", "3.12-slim"],
    ["docker://team/app:v1", "docker.io", "team/app", "v1"],
    ["docker.io/ubuntu", "docker.io", "library/ubuntu", "latest"],
    ["index.docker.io/a/b/c", "docker.io", "a/b/c", "latest"],
    ["localhost/app", "localhost", "app", "latest"],
    ["localhost:5000", "docker.io", "library/localhost", "5000"],
    ["host:5000/a__b/c-d", "host:5000", "a__b/c-d", "latest"],
    ["Registry.Example/app", "registry.example", "app", "latest"],
    ["[::1]:5000/app:T_1", "[::1]:5000", "app", "T_1"],
    ["docker:24", "docker.io", "library/docker", "24"],
  ])("%j is read as Docker reads it", (text, registry, repository, tag) => {
    expect(parseImageReference(text)).toEqual({ transport: "docker", registry, repository, tag });
  });

  test("may have a digest, with or without a tag", () => {
    expect(parseImageReference(`app@${DIGEST}`)).toEqual({
      transport: "docker",
      registry: "docker.io",
      repository: "library/app",
      digest: DIGEST,
    });
    expect(parseImageReference(`a.b:1/app:v1@${DIGEST}`)).toMatchObject({
      registry: "a.b:1",
      tag: "v1",
      digest: DIGEST,
    });
  });

  test.each([
    ["oci:/a b/c", { transport: "oci", path: "/a b/c" }],
    ["oci:dir:example.com/app:v1", { transport: "oci", path: "dir", tag: "example.com/app:v1" }],
    ["oci-archive:a.tar:", { transport: "oci-archive", path: "a.tar" }],
    ["docker-archive:a.tar:@1", { transport: "docker-archive", path: "a.tar", tag: "@1" }],
  ])("%s names a file", (text, expected) => {
    expect(parseImageReference(text)).toEqual(expected);
  });

  test.each([
    ["", /lower-case/],
    ["Ubuntu", /lower-case/],
    ["a/../b", /lower-case/],
    ["app:", /tag/],
    ["app:a?b", /tag/],
    ["app@sha256:abc", /digest/],
    ["host:99999/app", /HOST:PORT/],
    ["https://example.com/app", /scheme/],
    ["./image", /oci:/],
    ["oci:", /path/],
    ["docker-daemon:app:v1", /transports/],
    ["a".repeat(300), /255/],
    ["docker://user:ab/cd@example.com/app", /^"…@example/],
    [`https://user:p@ss@example.com/app@${DIGEST}`, /^"https:\/\/…@example.com\/app@sha256:/],
    ["docker://user:hunter2@example.com/app", /^"…@example/],
  ])("%j is refused with a mend", (text, message) => {
    expect(() => parseImageReference(text)).toThrow(expect.objectContaining(failure("IMAGE_BAD_REFERENCE", message)));
  });
});

test("access comes from the environment, for each registry", () => {
  const env = {
    DOCKER_CONFIG: "/config",
    VARVE_REGISTRY_MIRRORS: "https://hub.example, other.example=http://mirror.example/cache?a=b",
    VARVE_PLAIN_HTTP: "other.example",
  };
  const shared = { authFile: "/config/config.json", certificateDirectory: "/etc/docker/certs.d" };
  expect(resolveAccess("docker.io", {}, env)).toEqual({ ...shared, mirrors: ["https://hub.example/"] });
  expect(resolveAccess("other.example", {}, env)).toEqual({
    ...shared,
    mirrors: ["http://mirror.example/cache?a=b"],
    plainHttp: true,
  });
  expect(resolveAccess("other.example", { mirrors: [], plainHttp: false }, env)).toEqual(shared);
});

test("challenges may be several, and hold commas", () => {
  const challenges = parseChallenges([
    'Basic realm="a, \\"b\\""',
    'bearer Realm="https://t/x?y=z",scope="r:a:pull,push", service=s',
  ]);
  expect(challenges.map(({ scheme, parameters }) => [scheme, Object.fromEntries(parameters)])).toEqual([
    ["basic", { realm: 'a, "b"' }],
    ["bearer", { realm: "https://t/x?y=z", scope: "r:a:pull,push", service: "s" }],
  ]);
});
