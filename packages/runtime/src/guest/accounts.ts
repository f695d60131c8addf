// The guest's users and groups, cached for as long as its files are unchanged.
import { Batch, buffer, type Call, type Results, structure } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { GuestError } from "./errors.ts";
import { O_SAFE, STAT_BYTES, SYS } from "./linux.ts";
import { AGENT } from "./protocol.ts";

const FILES = ["/etc/passwd", "/etc/group"];
const FILE_BYTES_MAX = 1 << 20;
/** Where a `stat` keeps the inode, the size and the time of the last change. */
const STAMP_OFFSETS = [8, 48, 104, 112];
const ID_MAX = 2 ** 32 - 2;

export interface Account {
  readonly name: string;
  readonly uid: number;
  readonly gid: number;
  readonly groups: readonly number[];
  readonly home: string;
}

const ROOT = { name: "root", uid: 0, gid: 0, home: "/root" };

function parseId(text: string | undefined): number | undefined {
  return text !== undefined && /^\d{1,10}$/.test(text) && Number(text) <= ID_MAX ? Number(text) : undefined;
}

const recordsOf = (text: string): string[][] => text.split(/\r?\n/).map((line) => line.trim().split(":"));

export class AccountTable {
  readonly #users: Omit<Account, "groups">[];
  readonly #groups: { name: string; gid: number; members: string[] }[];
  readonly #userNames: Map<number, string>;
  readonly #groupNames: Map<number, string>;

  constructor(passwd: string, group: string) {
    const users = recordsOf(passwd).flatMap(([name, , uidText, gidText, , home]) => {
      const [uid, gid] = [parseId(uidText), parseId(gidText)];
      const isValid = name && !name.startsWith("#") && uid !== undefined && gid !== undefined;
      return isValid ? [{ name, uid, gid, home: home?.startsWith("/") ? home : "/" }] : [];
    });
    const groups = recordsOf(group).flatMap(([name, , gidText, members = ""]) => {
      const gid = parseId(gidText);
      return name && !name.startsWith("#") && gid !== undefined ? [{ name, gid, members: members.split(",") }] : [];
    });
    this.#users = [...users, ROOT];
    this.#groups = [...groups, { name: "root", gid: 0, members: [] }];
    this.#userNames = new Map(this.#users.toReversed().map(({ uid, name }) => [uid, name]));
    this.#groupNames = new Map(this.#groups.toReversed().map(({ gid, name }) => [gid, name]));
  }

  /** Reads `user`, `uid`, `user:group` or `uid:gid` as Docker does. Empty means `user` if there is one, else root. */
  resolve(spelling: string): Account {
    const [userText, groupText] = spelling.split(":");
    const user = this.#findUser(userText);
    if (!groupText) {
      const memberships = this.#groups.filter(({ members }) => members.includes(user.name)).map(({ gid }) => gid);
      return { ...user, groups: [...new Set([user.gid, ...memberships])] };
    }
    const gid = this.#groups.find(({ name }) => name === groupText)?.gid ?? parseId(groupText);
    if (gid === undefined) throw new GuestError("UNKNOWN_USER", `The sandbox has no group named '${groupText}'.`);
    return { ...user, gid, groups: [gid] };
  }

  userName(uid: number): string {
    return this.#userNames.get(uid) ?? String(uid);
  }

  groupName(gid: number): string {
    return this.#groupNames.get(gid) ?? String(gid);
  }

  #findUser(text: string): Omit<Account, "groups"> {
    const named = this.#users.find(({ name }) => name === (text || "user"));
    if (named) return named;
    const uid = text ? parseId(text) : 0;
    if (uid === undefined) throw new GuestError("UNKNOWN_USER", `The sandbox has no user named '${text}'.`);
    return this.#users.find((user) => user.uid === uid) ?? { name: text, uid, gid: 0, home: "/" };
  }
}

export class Accounts {
  readonly #channel: Channel;
  #cached: { table: AccountTable; stamps: bigint[][] } | undefined;

  constructor(channel: Channel) {
    this.#channel = channel;
  }

  /** What was true when last asked. A batch that builds on it starts with `guard`. */
  get cached(): AccountTable | undefined {
    return this.#cached?.table;
  }

  /** Makes the batch end here if the cache is out of date, and returns the call that succeeds if it is not. */
  guard(batch: Batch): Call {
    const stamps = this.#cached?.stamps ?? [[-1n], [-1n]];
    return FILES.map((path, index) => batch.call(AGENT.unchanged, [path, ...stamps[index]]))[FILES.length - 1];
  }

  async current(): Promise<AccountTable> {
    const table = this.cached;
    if (!table) return this.load();
    const batch = new Batch();
    const guard = this.guard(batch);
    return (await this.#channel.attempt(batch)).succeeded(guard) ? table : this.load();
  }

  async load(): Promise<AccountTable> {
    const batch = new Batch();
    const calls = FILES.map((path) => {
      const status = batch.call(SYS.stat, [path, structure(STAT_BYTES)], { tolerate: "any" });
      const fd = batch.call(SYS.open, [path, O_SAFE], { tolerate: "any", opens: "for-batch" });
      return { status, text: batch.call(SYS.read, [fd, ...buffer(FILE_BYTES_MAX)], { tolerate: "any" }) };
    });
    const results = await this.#channel.run(batch);
    const [passwd, group] = calls.map(({ text }) => (results.succeeded(text) ? results.output(text).toString() : ""));
    const table = new AccountTable(passwd, group);
    this.#cached = { table, stamps: calls.map(({ status }) => stampOf(results, status)) };
    return table;
  }
}

function stampOf(results: Results, status: Call): bigint[] {
  return STAMP_OFFSETS.map((offset) =>
    results.succeeded(status) ? results.output(status).readBigInt64LE(offset) : 0n,
  );
}
