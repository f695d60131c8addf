// A packet must pass every table, so another firewall that forwards nothing by default would cut guests off.

import { execFile } from "node:child_process";
import { readFile } from "node:fs/promises";
import { promisify } from "node:util";
import { NetworkNamespace } from "@varve/native";
import { ifExists } from "@varve/native/portable";
import { INTERFACE_PREFIX } from "./host-table.ts";

const OUTPUT_BYTES_MAX = 16 << 20;
const LOCK_SECONDS = "10";

/** Gives `undefined` if the program is not installed. */
async function iptables(program: string, args: readonly string[]): Promise<string | undefined> {
  const options = { env: { PATH: `${process.env.PATH}:/usr/sbin:/sbin` }, maxBuffer: OUTPUT_BYTES_MAX };
  return (await ifExists(promisify(execFile)(program, ["--wait", LOCK_SECONDS, ...args], options)))?.stdout;
}

/** Asking the legacy program would itself load its table. */
async function programsInUse(): Promise<string[]> {
  const legacyTables = (await ifExists(readFile("/proc/net/ip_tables_names", "utf8"))) ?? "";
  return ["iptables-nft", ...(/^filter$/m.test(legacyTables) ? ["iptables-legacy"] : [])];
}

/**
 * Where iptables' FORWARD policy is DROP, as Docker and ufw set it, leaves two rules for `cidr` at the end of that chain, so
 * the operator's own rules still come first. With no `cidr` it leaves none. Gives whether there are any.
 */
export async function passThroughIptables(tag: string, cidr: string | undefined): Promise<boolean> {
  const accept = `-m comment --comment ${tag} -j ACCEPT`;
  const rules = [
    `FORWARD -s ${cidr} -i ${INTERFACE_PREFIX}+ ${accept}`,
    `FORWARD -d ${cidr} -o ${INTERFACE_PREFIX}+ -m conntrack --ctstate RELATED,ESTABLISHED ${accept}`,
  ];
  let needed = false;
  for (const program of await programsInUse()) {
    const lines = (await iptables(program, ["-S", "FORWARD"]))?.split("\n") ?? [];
    const present = new Set(lines.filter((line) => line.endsWith(accept)).map((line) => line.slice("-A ".length)));
    const wanted = new Set(cidr && lines.includes("-P FORWARD DROP") ? rules : []);
    for (const rule of wanted.difference(present)) await iptables(program, ["-A", ...rule.split(" ")]);
    for (const rule of present.difference(wanted)) await iptables(program, ["-D", ...rule.split(" ")]);
    needed ||= wanted.size > 0;
  }
  return needed;
}

/** Warnings about firewalls that only their owner should edit, each with its mend. */
export async function findObstacles(cidr: string, iptablesIsHandled: boolean): Promise<string[]> {
  const warnings: string[] = [];
  for (const listing of (await new NetworkNamespace().nftables("list chains", OUTPUT_BYTES_MAX)).split(/^table /m)) {
    const [, table] = /^((?:ip|inet) \S+) \{/.exec(listing) ?? [];
    if (table === "inet firewalld") {
      warnings.push(`firewalld may cut guests off. If so, run: firewall-cmd --zone=trusted --add-source=${cidr}`);
    }
    if (!table || (table === "ip filter" && iptablesIsHandled)) continue;
    for (const [, chain] of listing.matchAll(/chain (\S+) \{\s*type filter hook forward [^;]*; policy drop;/g)) {
      const rule = `nft add rule ${table} ${chain}`;
      warnings.push(
        `The chain ${chain} of the table ${table} drops forwarded packets by default, which cuts guests off. Unless it accepts theirs already, run: ${rule} ip saddr ${cidr} accept; ${rule} ip daddr ${cidr} ct state established,related accept`,
      );
    }
  }
  return warnings;
}
