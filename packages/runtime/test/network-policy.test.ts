import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { parseNameServer } from "../src/network/dns/upstream.ts";
import { bandwidthSchema, type NetworkPolicy, networkPolicySchema, Rules } from "../src/network/policy.ts";
import { EVERYTHING, includes, toNumber, toText } from "../src/network/ranges.ts";
import { Perimeter } from "../src/network/settings.ts";

const DENY_ALL = { denyOut: ["0.0.0.0/0"] };
const complaint = (policy: unknown): string | undefined =>
  networkPolicySchema.safeParse(policy).error?.issues[0].message;
const rulesOf = (policy: NetworkPolicy): Rules => new Rules(policy, [EVERYTHING]);

describe("a policy", () => {
  test.for(["8.8.8.8", "10.1.2.3/8", "::/0", "2001:db8::1", "localhost", "Example.COM.", "*.com", "*", "bücher.de"])(
    "may allow %s, and keeps its spelling",
    (entry) => {
      const policy = { ...DENY_ALL, allowOut: [entry] };
      expect(networkPolicySchema.parse(policy)).toEqual(policy);
    },
  );

  test.for([
    ...["", " ", "1.2.3", "1.2.3.256", "01.2.3.4", "0x7f000001", "1.2.3.4/33", "1.2.3.4/", "::/129", "1.2.3.4:80"],
    ...["https://a.com", "a.com/x", "a.com:443", "a.*.com", "*a.com", "a..com", ".a.com", "a.com\n", "a; drop"],
    `${"a".repeat(64)}.com`,
  ])("names the bad entry %j", (entry) => {
    expect(complaint({ ...DENY_ALL, allowOut: [entry] })).toContain(`allowOut has ${JSON.stringify(entry)}`);
  });

  test("is refused with the mend where it would not do what it seems to", () => {
    expect(complaint({ denyOut: ["a.com"] })).toContain("Domains cannot be denied");
    expect(complaint({ allowOut: ["a.com"] })).toContain("Add 0.0.0.0/0");
    expect(complaint({ allowOut: ["a.com"], allowInternetAccess: false })).toBeUndefined();
    expect(complaint({ dnsServers: ["dns.google"] })).toContain("not an IPv4 address");
    expect(complaint({ denyOut: Array(1001).fill("1.1.1.1") })).toContain("at most 1000");
    expect(bandwidthSchema.safeParse({ egressBytesPerSecond: 0 }).error?.message).toContain("from 1024");
  });

  test("reaches an address if it is allowed or not denied, and the operator permits it", async () => {
    const near = fc.nat(255).map((low) => toNumber("100.63.255.128") + low);
    const blocks = fc.array(
      fc.record({ address: near, prefix: fc.oneof(fc.integer({ min: 24, max: 32 }), fc.nat(32)) }),
    );
    type Block = { address: number; prefix: number };
    const spell = ({ address, prefix }: Block): string => `${toText(address)}/${prefix}`;
    const permitted = new Perimeter({}).permitted([]);
    const property = fc.property(blocks, blocks, fc.boolean(), near, (allow, deny, allowInternetAccess, target) => {
      const has = ({ address, prefix }: Block): boolean => prefix === 0 || (address ^ target) >>> (32 - prefix) === 0;
      const policy = { allowOut: allow.map(spell), denyOut: deny.map(spell), allowInternetAccess };
      const wanted = allow.some(has) || (allowInternetAccess && !deny.some(has));
      expect(includes(new Rules(policy, permitted).reachable, target)).toBe(wanted && target < toNumber("100.64.0.0"));
    });
    await fc.assert(property, { seed: 1, numRuns: 1000 });
  });

  test("with the internet off resolves its domains alone", () => {
    const rules = rulesOf({
      denyOut: ["0.0.0.0/1", "128.0.0.0/1"],
      allowOut: ["*.a.com", "B.com.", "bücher.de", "1.1.1.1"],
    });
    const allowed = ["x.a.com", "y.x.a.com", "b.com", "xn--bcher-kva.de"];
    const others = ["a.com", "xa.com", "x.b.com", "b.com.evil.org", "com", ".", "1.1.1.1"];
    expect([...allowed, ...others].filter((name) => rules.resolves(name))).toEqual(allowed);
    expect(rulesOf({ denyOut: ["8.0.0.0/8"] }).resolves("any.org")).toBe(true);
    expect(rulesOf({ ...DENY_ALL, allowOut: ["0.0.0.0/0"] }).resolves("any.org")).toBe(true);
  });

  test("opens its name servers only beside a domain, and none by default", () => {
    const dnsServers = ["1.1.1.1"];
    expect(rulesOf({ ...DENY_ALL, dnsServers }).reachable).toEqual([]);
    expect(rulesOf({ ...DENY_ALL, allowOut: ["a.com"] }).reachable).toEqual([]);
    expect(includes(rulesOf({ ...DENY_ALL, allowOut: ["a.com"], dnsServers }).reachable, toNumber("1.1.1.1"))).toBe(
      true,
    );
  });
});

describe("the operator's settings", () => {
  test("never open the host, sandboxes, metadata or what is denied", () => {
    const perimeter = new Perimeter({
      allow: ["10.0.0.0/8", "100.64.0.0/10", "192.168.1.0/24:8000"],
      deny: ["10.5.0.0/16"],
    });
    const host = { first: toNumber("10.1.1.1"), last: toNumber("10.1.1.1") };
    const open = ["10.1.1.2", "100.64.0.1", "192.168.1.1", "8.8.8.8"];
    const closed = [
      "10.1.1.1",
      "10.213.0.1",
      "10.5.0.1",
      "100.100.100.200",
      "169.254.169.254",
      "127.0.0.1",
      "172.16.0.1",
    ];
    const permitted = (port?: number): string[] =>
      [...open, ...closed].filter((address) => includes(perimeter.permitted([host], port), toNumber(address)));
    expect(permitted()).toEqual(open);
    expect(permitted(53)).toEqual(open.toSpliced(2, 1));
  });

  test.for([
    [{ range: "8.8.0.0/16" }, "must lie within a private range"],
    [{ range: "10.0.0.0/30" }, "needs a prefix from /12 to /28"],
    [{ range: "10.213.0.1/16" }, "Write 10.213.0.0/16"],
    [{ allow: ["169.254.0.0/16"] }, "must lie within a private range"],
    [{ allow: ["10.0.0.1:0"] }, "needs a port"],
    [{ allow: ["fd00::/8"] }, "is not an IPv4 address"],
    [{ deny: ["10.0.0.1 }"] }, "is not an IPv4 address"],
  ] as const)("refuse %j", ([settings, message]) => {
    expect(() => new Perimeter(settings)).toThrow(message);
  });

  test("take name servers with or without a port", () => {
    expect(["::1", "[::1]:5353", "127.0.0.53:54"].map(parseNameServer)).toEqual([
      { host: "::1", port: 53 },
      { host: "::1", port: 5353 },
      { host: "127.0.0.53", port: 54 },
    ]);
    expect(() => parseNameServer("dns.example:53")).toThrow('--network-dns "dns.example:53" is not an address');
  });
});
