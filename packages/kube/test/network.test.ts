import { BlockList } from "node:net";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import type { NetworkRule } from "../src/kinds.ts";
import { networkOf } from "../src/pod/network.ts";

const egressOf = (...egress: NetworkRule[]) => networkOf({ networkPolicy: { egress } }).egress;
const DNS = { ports: [{ port: 53 }], to: [{}] };

function has(blocks: readonly string[], address: string): boolean {
  const list = new BlockList();
  for (const block of blocks) list.addSubnet(block.split("/")[0], Number(block.split("/")[1]));
  return list.check(address);
}

test("a policy opens exactly the addresses that the rules do", async () => {
  const address = fc
    .array(fc.constantFrom(0, 1, 8, 127, 128, 255), { minLength: 4, maxLength: 4 })
    .map((parts) => parts.join("."));
  const cidr = fc.tuple(address, fc.constantFrom(0, 1, 2, 8, 9, 24, 31, 32)).map((parts) => parts.join("/"));
  const blocks = fc.array(fc.record({ cidr, except: fc.array(cidr, { maxLength: 2 }) }), { maxLength: 4 });
  const holds = fc.asyncProperty(
    blocks,
    fc.boolean(),
    fc.array(address, { minLength: 20 }),
    (given, dns, addresses) => {
      const { allowOut, denyOut } = egressOf(...given.map((ipBlock) => ({ to: [{ ipBlock }] })), ...(dns ? [DNS] : []));
      for (const one of addresses)
        expect(has(allowOut, one) || !has(denyOut, one)).toBe(
          given.some((it) => has([it.cidr], one) && !has(it.except, one)),
        );
    },
  );
  await fc.assert(holds, { seed: 1, numRuns: 100 });
});

test("no rule denies all, an empty rule allows all, and a DNS rule keeps names resolving", () => {
  const to = [{ ipBlock: { cidr: "128.0.0.0/1" } }, { ipBlock: { cidr: "::/0" } }];
  expect(egressOf()).toEqual({ allowOut: [], denyOut: ["0.0.0.0/0"] });
  expect(egressOf({})).toEqual({ allowOut: [], denyOut: [] });
  expect(egressOf({ to })).toEqual({ allowOut: ["128.0.0.0/1"], denyOut: ["0.0.0.0/0"] });
  expect(egressOf({ to }, DNS)).toEqual({ allowOut: [], denyOut: ["0.0.0.0/1"] });
});

test("a rule that is not by address is refused by name", () => {
  expect(() => egressOf({}, { ports: [{ port: 53, endPort: 443 }] })).toThrow("egress[1].ports");
  expect(() => egressOf({ to: [{}] })).toThrow("egress[0].to[0]");
  expect(() => egressOf({ to: [{ ipBlock: { cidr: "10.0.0.0/33" } }] })).toThrow("egress[0].to[0].ipBlock.cidr");
});

test("ports need the traffic token unless everything is admitted", () => {
  const isPublic = (ingress?: NetworkRule[]): boolean => networkOf({ networkPolicy: { ingress } }).allowPublicTraffic;
  expect([isPublic(), isPublic([{ from: [{}] }]), isPublic([{ ports: [{ port: 80 }] }]), isPublic([{}])]).toEqual([
    false,
    false,
    false,
    true,
  ]);
  expect(networkOf({ networkPolicyManagement: "Unmanaged", networkPolicy: {} })).toEqual({
    egress: { allowOut: [], denyOut: [] },
    allowPublicTraffic: true,
  });
});
