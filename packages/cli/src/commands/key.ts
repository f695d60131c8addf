import type { Command } from "commander";
import { integerBetween, parseMebibytes } from "../arguments.ts";
import { Client, segment } from "../client.ts";
import { CliError } from "../errors.ts";
import { type OutputFlags, printListing, relativeTime, withOutputOptions } from "../listing.ts";
import { formatBytes, printJson } from "../output.ts";

interface Key {
  readonly id: string;
  readonly name: string;
  readonly team: string;
  readonly admin: boolean;
  readonly mask: string;
  readonly createdAt: string;
}

type Amounts = Record<"sandboxes" | "cpuCount" | "memoryMB", number>;

interface Team {
  readonly team: string;
  readonly keys: number;
  readonly quota: Partial<Amounts>;
  readonly running: Amounts;
}

/** Commander would turn a null into an empty string. */
type Limit = number | "none";
type QuotaFlags = Partial<Record<"sandboxes" | "cpu" | "memory", Limit>>;

const orNone =
  (parse: (text: string) => number) =>
  (text: string): Limit =>
    /^\s*(none|unlimited)\s*$/i.test(text) ? "none" : parse(text);

async function create(
  team: string | undefined,
  flags: { admin?: boolean; name?: string; json?: boolean },
): Promise<void> {
  if (team === undefined && !flags.admin)
    throw new CliError("Name the key's team, as in 'varve key create acme', or give --admin.");
  const body = { team, admin: flags.admin, name: flags.name };
  const made = await new Client().call<Key & { key: string }>("POST", "/varve/keys", body);
  if (flags.json) return printJson(made);
  const kind = made.admin ? "an admin key" : "a key";
  console.error(`Made ${kind} of the team ${made.team}, with the ID ${made.id}. It cannot be shown again.`);
  console.log(made.key);
}

async function listKeys(team: string | undefined, flags: OutputFlags): Promise<void> {
  const query = team === undefined ? "" : `?team=${segment(team)}`;
  printListing(flags, await new Client().call<Key[]>("GET", `/varve/keys${query}`), {
    ID: (key) => key.id,
    TEAM: (key) => key.team,
    ROLE: (key) => (key.admin ? "admin" : "team"),
    KEY: (key) => key.mask,
    CREATED: (key) => relativeTime(key.createdAt),
    NAME: (key) => key.name,
  });
}

async function revoke(prefixes: string[]): Promise<void> {
  const client = new Client();
  const keys = await client.call<Key[]>("GET", "/varve/keys");
  const ids = prefixes.map((prefix) => {
    if (prefix.startsWith("e2b_"))
      throw new CliError("Give the key's ID, not the key. 'varve key ls' shows how each ends.");
    const matches = prefix === "" ? [] : keys.filter(({ id }) => id.startsWith(prefix));
    if (matches.length === 1) return matches[0].id;
    if (matches.length === 0) throw new CliError(`No key has the ID "${prefix}". See 'varve key ls'.`);
    throw new CliError(`"${prefix}" could be ${matches[0].id} or ${matches[1].id}. Give more of the ID.`);
  });
  for (const id of new Set(ids)) await client.call("DELETE", `/varve/keys/${id}`);
}

async function listTeams(flags: OutputFlags): Promise<void> {
  const use =
    (field: keyof Amounts, show: (amount: number) => string = String) =>
    ({ running, quota: { [field]: limit } }: Team): string =>
      limit === undefined ? show(running[field]) : `${show(running[field])} of ${show(limit)}`;
  printListing(flags, await new Client().call<Team[]>("GET", "/varve/teams"), {
    TEAM: (team) => team.team,
    KEYS: (team) => `${team.keys}`,
    SANDBOXES: use("sandboxes"),
    CPUS: use("cpuCount"),
    MEMORY: use("memoryMB", (mebibytes) => formatBytes(mebibytes * 2 ** 20)),
  });
}

async function setQuota(team: string, { sandboxes, cpu, memory }: QuotaFlags): Promise<void> {
  const given = Object.entries({ sandboxes, cpuCount: cpu, memoryMB: memory }).filter(
    ([, limit]) => limit !== undefined,
  );
  if (given.length === 0) throw new CliError("Give --sandboxes, --cpu or --memory. 'varve team ls' shows the quotas.");
  const body = Object.fromEntries(given.map(([field, limit]) => [field, limit === "none" ? null : limit]));
  await new Client().call("PATCH", `/varve/teams/${segment(team)}/quota`, body);
}

export function addKeyCommands(program: Command): void {
  const key = program.command("key").alias("keys").description("make, list and revoke API keys");
  key
    .command("create")
    .description("make a key, and print it this once")
    .argument("[team]", "the team whose sandboxes, templates and volumes it sees")
    .option("--admin", "it sees every team, manages keys, and can use the server's files and registry logins")
    .option("--name <text>", "a note of what it is for")
    .option("--json", "print JSON")
    .action(create);
  withOutputOptions(key.command("ls").alias("list"))
    .description("list keys")
    .argument("[team]", "only this team's")
    .action(listKeys);
  key
    .command("revoke")
    .alias("rm")
    .description("end keys at once; the team's sandboxes run on")
    .argument("<id...>", "IDs from 'varve key ls', or their unique starts")
    .action(revoke);

  const team = program.command("team").alias("teams").description("show teams and set their quotas");
  withOutputOptions(team.command("ls").alias("list"))
    .description("list teams, with their use and quotas")
    .action(listTeams);
  const count = orNone(integerBetween(0, 2 ** 31));
  team
    .command("quota")
    .description('limit what a team runs at once; "none" lifts a limit')
    .argument("<team>")
    .option("--sandboxes <count>", "running sandboxes", count)
    .option("--cpu <count>", "their CPUs together", count)
    .option("--memory <size>", "their memory together, in MiB or with a unit", orNone(parseMebibytes))
    .action(setQuota);
}
