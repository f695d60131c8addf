// What a container runtime would arrange around an image.
import { posix } from "node:path";
import type { Account } from "./accounts.ts";
import { Batch, buffer } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { type ProcessDefaults, resolvePath, SAVED_PATH_VARIABLE } from "./defaults.ts";
import { closeDescriptor, makeDirectories, type Owner, ROOT_OWNER } from "./directories.ts";
import { Describer } from "./entries.ts";
import { AT, O, O_SAFE, OPEN_TREE_CLONE, SYS } from "./linux.ts";
import { whereItCanBeDone } from "./optional.ts";

const TEXT_BYTES_MAX = 1 << 20;
const RUN_DEPTH_MAX = 8;
const PROFILE_SCRIPT = "/etc/profile.d/00-varve-path.sh";
const RESTORE_PATH = `[ -z "\${${SAVED_PATH_VARIABLE}-}" ] || export PATH="$${SAVED_PATH_VARIABLE}"\n`;
const OWN_HOSTS_LINE = /^127\.0\.1\.1\t.*\t# this sandbox$/m;
const LOCALHOST_LINES = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/** Text is Latin-1 here, so that any bytes come back as they were. A missing file is empty. */
async function editText(channel: Channel, path: string, edit: (text: string) => string): Promise<void> {
  const reading = new Batch();
  const source = reading.call(SYS.open, [path, O_SAFE], { opens: "for-batch", tolerate: "any" });
  const read = reading.call(SYS.read, [source, ...buffer(TEXT_BYTES_MAX)], { subject: path });
  const results = await channel.run(reading);
  const before = results.succeeded(source) ? results.output(read).toString("latin1") : "";
  const after = Buffer.from(edit(before), "latin1");
  if (before.length === TEXT_BYTES_MAX || after.toString("latin1") === before) return;

  const writing = new Batch();
  const options = { subject: path };
  const fd = writing.call(SYS.open, [path, O_SAFE | O.WRONLY | O.CREAT, 0o644], { ...options, opens: "for-batch" });
  writing.call(SYS.write, [fd, after, after.length], options);
  if (after.length < before.length) writing.call(SYS.ftruncate, [fd, after.length], options);
  await channel.run(writing);
}

const withLine = (text: string, line: string): string =>
  `${text}${text === "" || text.endsWith("\n") ? "" : "\n"}${line}`;

/** Without this `sudo` complains, and programs that look up their own host fail. */
export function listHostname(channel: Channel, hostname: string): Promise<void> {
  const line = `127.0.1.1\t${hostname.replace(/[^\w.-]/g, "-")}\t# this sandbox`;
  const edit = (text: string): string => {
    const hosts = /^[^#\n]*\slocalhost(\s|$)/m.test(text) ? text : withLine(text, LOCALHOST_LINES);
    return OWN_HOSTS_LINE.test(hosts) ? hosts.replace(OWN_HOSTS_LINE, line) : withLine(hosts, `${line}\n`);
  };
  return whereItCanBeDone(editText(channel, "/etc/hosts", edit));
}

async function keepPathInLoginShells(channel: Channel): Promise<void> {
  const edit = (profile: string): string =>
    /^[^#\n]*\/etc\/profile\.d/m.test(profile) || !profile.includes("PATH") || profile.includes(RESTORE_PATH)
      ? profile
      : withLine(profile, RESTORE_PATH);
  await editText(channel, "/etc/profile", edit);
  await editText(channel, PROFILE_SCRIPT, () => `# Keeps the PATH that the command was given.\n${RESTORE_PATH}`);
}

/** Services expect the directories that their packages made in /run, which the tmpfs there hides. */
async function restoreRunDirectories(channel: Channel): Promise<void> {
  const opening = new Batch();
  const tree = opening.call(SYS.open_tree, [AT.FDCWD, "/", OPEN_TREE_CLONE | O.CLOEXEC], { opens: "for-session" });
  const fd = (await channel.run(opening)).value(tree);
  try {
    const bare = `/proc/self/fd/${fd}`;
    const entries = await new Describer(channel, {}).tree(`${bare}/run`, RUN_DEPTH_MAX);
    await channel.runEach(entries, (batch, { kind, path, mode, uid, gid }) => {
      if (kind === "directory") makeIfMissing(batch, path.slice(bare.length), mode, { uid, gid });
      return undefined;
    });
  } finally {
    closeDescriptor(channel, fd);
  }
}

/** Each later call takes mkdir's result for an argument that does not matter, and so is skipped if that fails. */
function makeIfMissing(batch: Batch, path: string, mode: number, { uid, gid }: Owner): void {
  const made = batch.call(SYS.mkdir, [path, 0], { tolerate: "any" });
  batch.call(SYS.fchownat, [made, path, uid, gid, 0], { tolerate: "any" });
  batch.call(SYS.fchmodat, [made, path, mode & 0o7777], { tolerate: "any" });
}

export async function prepareImage(channel: Channel, account: Account, defaults: ProcessDefaults): Promise<void> {
  await whereItCanBeDone(restoreRunDirectories(channel));
  const batch = new Batch();
  for (const path of ["/tmp", "/run/lock"]) makeIfMissing(batch, path, 0o1777, ROOT_OWNER);
  makeIfMissing(batch, "/root", 0o700, ROOT_OWNER);
  await channel.run(batch);
  const directories = [
    { path: posix.dirname(PROFILE_SCRIPT), owner: ROOT_OWNER },
    ...(defaults.workingDir ? [{ path: resolvePath("", account, defaults), owner: account }] : []),
  ];
  for (const { path, owner } of directories) {
    const making = new Batch();
    makeDirectories(making, path, owner);
    await whereItCanBeDone(channel.run(making));
  }
  await whereItCanBeDone(keepPathInLoginShells(channel));
}
