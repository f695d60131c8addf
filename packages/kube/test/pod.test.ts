import { describe, expect, test } from "vitest";
import type { Blueprint } from "../src/kinds.ts";
import { commandOf, expand } from "../src/pod/environment.ts";
import { imageRequestOf } from "../src/pod/image-request.ts";
import { covers } from "../src/pod/pull-secrets.ts";
import { quantity } from "../src/pod/quantity.ts";
import { podOf } from "../src/pod/spec.ts";

const MAIN = { name: "main", image: "python:3.12" };
const blueprint = (container: object = {}, pod: object = {}): Blueprint => ({
  podTemplate: { spec: { containers: [{ ...MAIN, ...container }], ...pod } },
});

describe("a pod's spec", () => {
  test.each<[string, Blueprint]>([
    ["spec.service", { ...blueprint(), service: true }],
    ["spec.podTemplate.spec.containers:", blueprint({}, { containers: [MAIN, MAIN] })],
    ["spec.initContainers", blueprint({}, { initContainers: [MAIN] })],
    ["spec.automountServiceAccountToken", blueprint({}, { automountServiceAccountToken: true })],
    ["spec.fieldOfTheFuture", blueprint({}, { fieldOfTheFuture: 1 })],
    ["volumes[0].hostPath", blueprint({}, { volumes: [{ name: "a", hostPath: { path: "/" } }] })],
    ["volumes[0].nfs", blueprint({}, { volumes: [{ name: "a", nfs: {} }] })],
    ["containers[0].ports[0].hostPort", blueprint({ ports: [{ containerPort: 80, hostPort: 80 }] })],
    ["readOnlyRootFilesystem", blueprint({ securityContext: { readOnlyRootFilesystem: true } })],
    ["readinessProbe.grpc", blueprint({ readinessProbe: { grpc: { port: 1 } } })],
    ["tcpSocket.host", blueprint({ livenessProbe: { tcpSocket: { port: 1, host: "example.com" } } })],
    ["fieldRef.fieldPath", blueprint({ env: [{ name: "A", valueFrom: { fieldRef: { fieldPath: "status.podIP" } } }] })],
  ])("is refused for %s", (field, given) => {
    const refusal = { reason: "UnsupportedField", retry: false, message: expect.stringContaining(field) };
    expect(() => podOf(given)).toThrow(expect.objectContaining(refusal));
  });

  test.each<[string, Blueprint]>([
    ["limits.memory", blueprint({ resources: { limits: { memory: "1GB" } } })],
    ["limits.cpu", blueprint({ resources: { limits: { cpu: -1 } } })],
    ["volumeMounts[0].name", blueprint({ volumeMounts: [{ name: "none", mountPath: "/a" }] })],
    ["mountPath", blueprint({ volumeMounts: [{ name: "a", mountPath: "/a/../b" }] }, { volumes: [{ name: "a" }] })],
    ["secretRef.name", blueprint({ envFrom: [{ secretRef: { name: "../other/secrets/a" } }] })],
    ['no port named "web"', blueprint({ readinessProbe: { httpGet: { port: "web" } } })],
  ])("is invalid for %s", (field, given) => {
    expect(() => podOf(given)).toThrow(
      expect.objectContaining({ reason: "InvalidSpec", message: expect.stringContaining(field) }),
    );
  });

  test("may ask for nothing in a refused field, and has null for absent", () => {
    const pod = podOf(
      blueprint(
        { lifecycle: {}, env: null, resources: { limits: null } },
        { hostNetwork: false, initContainers: [], volumes: null },
      ),
    );
    expect(pod).toMatchObject({ volumes: [], container: { env: [] } });
  });

  test.each([
    ["500m", 0.5],
    ["1.5Gi", 1.5 * 2 ** 30],
    ["129e6", 129e6],
    ["2k", 2000],
    [".5", 0.5],
    [2, 2],
    ["1E", 1e18],
  ])("reads the quantity %s", (text, amount) => expect(quantity.parse(text)).toBe(amount));

  test.each([
    [{}, { cpuCount: undefined, memoryMB: undefined, diskSizeMB: undefined }],
    [
      { limits: { cpu: "1100m", memory: "1G" }, requests: { cpu: 1 } },
      { cpuCount: 2, memoryMB: 954 },
    ],
    [{ requests: { cpu: "10m", memory: "64Mi" } }, { cpuCount: 1, memoryMB: 512 }],
    [{ limits: { memory: "32Mi", "ephemeral-storage": "100Gi" } }, { memoryMB: 128, diskSizeMB: 102_400 }],
  ])("sizes a machine for %j", (resources, shape) => {
    expect(imageRequestOf("a", podOf(blueprint({ resources })))).toMatchObject(shape);
  });

  test.each([
    ["python", "Always"],
    ["host:5000/a", "Always"],
    ["a:latest", "Always"],
    ["a:1", "IfNotPresent"],
    ["a@sha256:0", "IfNotPresent"],
  ])("pulls %s %s", (image, policy) =>
    expect(imageRequestOf("a", podOf(blueprint({ image }))).pullPolicy).toBe(policy),
  );
});

describe("a command", () => {
  const environment = new Map([
    ["A", "$(B)"],
    ["B", "b"],
  ]);

  test.each([
    ["$(B)-$(B)", "b-b"],
    ["$(A)", "$(B)"],
    ["$$(B)", "$(B)"],
    ["$$$(B)", "$b"],
    ["$(C) $B", "$(C) $B"],
    ["$(B $$", "$(B $"],
    ["$", "$"],
  ])("expands %s", (text, expanded) => expect(expand(text, environment)).toBe(expanded));

  test("cannot grow without bound", () => {
    expect(() => expand("$(A)".repeat(1000), new Map([["A", "a".repeat(1000)]]))).toThrow("expands beyond");
  });

  test.each([
    [{}, ["entry", "$(B)"]],
    [{ args: ["$(B)"] }, ["entry", "b"]],
    [{ command: ["own"] }, ["own"]],
    [{ command: ["own"], args: ["x"] }, ["own", "x"]],
  ])("joins %j with the image's", (given, words) => {
    expect(commandOf(podOf(blueprint(given)).container, { entrypoint: ["entry"], cmd: ["$(B)"] }, environment)).toEqual(
      words,
    );
  });
});

test.each([
  ["https://index.docker.io/v1/", "python:3", true],
  ["docker.io/acme", "acme/app@sha256:0", true],
  ["*.example.com", "eu.example.com/app", true],
  ["host:5000/team", "host:5000/team/app:1", true],
  ["https://index.docker.io/v1/", "example.com/app", false],
  ["*.example.com", "example.com/app", false],
  ["example.com", "example.com.example.org/app", false],
  ["host:5000", "host:5001/app", false],
  ["example.com/team", "example.com/teams/app", false],
])("a login for %s covers %s: %s", (key, image, expected) => expect(covers(key, image)).toBe(expected));
