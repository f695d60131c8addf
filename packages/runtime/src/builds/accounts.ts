// Adds users by editing the guest's files, since an image need not have useradd.

import { codeOf, ifExists } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";
import type { Owner } from "../guest/directories.ts";
import type { Guest } from "../guest/index.ts";
import { type CommandOptions, runCommand } from "./commands.ts";
import { stageEntries } from "./copy/stage-files.ts";
import { writeEntries, writeText } from "./copy/writer.ts";

const FIRST_ID = 1000;
const FILE_BYTES_MAX = 1 << 20;
const USER_NAME = /^[a-zA-Z_][\w.-]{0,31}$/;
const INSTALL_MS = 10 * 60_000;

/** The programs that the SDKs' shortcuts and ready commands rely on. */
const TOOLS = ["sudo", "bash", "curl", "git", "jq", "ss", "pgrep"];

/** Installs what is missing with whichever package manager there is, and ends by listing what still is. */
const INSTALL = `
PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
has() { command -v "$1" >/dev/null 2>&1; }
missing() { for tool in ${TOOLS.join(" ")}; do has $tool || printf '%s ' $tool; done; }
packages() {
  for tool in $(missing); do case $tool in ss) echo $1;; pgrep) echo $2;; *) echo $tool;; esac; done
  echo ca-certificates
}
if [ -z "$(missing)" ]; then :
elif has apt-get; then
  apt="apt-get -qq -o Acquire::Retries=0 -o Acquire::http::Timeout=20 -o Dpkg::Options::=--force-confold"
  # One stale repository fails the update, and the others still serve.
  $apt update
  DEBIAN_FRONTEND=noninteractive $apt install --no-install-recommends $(packages iproute2 procps)
  apt-get clean
elif has apk; then apk add --no-cache $(packages iproute2 procps)
elif has dnf; then dnf -qy --setopt=strict=0 install $(packages iproute procps-ng)
elif has microdnf; then microdnf -y install $(packages iproute procps-ng)
elif has yum; then yum -qy install $(packages iproute procps-ng)
elif has zypper; then zypper -qn install $(packages iproute2 procps)
elif has pacman; then pacman -Sy --noconfirm $(packages iproute2 procps-ng)
fi
echo; echo "Missing: $(missing)"`;

const exists = async (guest: Guest, path: string): Promise<boolean> =>
  (await ifExists(guest.files.stat(path))) !== undefined;

/** A file of lines of fields, such as /etc/passwd. It is read as Latin-1, so that any bytes go back as they were. */
async function openTable(guest: Guest, path: string): Promise<{ rows: string[][]; save(): Promise<void> } | undefined> {
  await using file = await ifExists(guest.files.open(path));
  if (!file) return undefined;
  if ((file.size ?? Infinity) > FILE_BYTES_MAX) throw new RuntimeError("BAD_REQUEST", `${path} is over 1 MiB.`);
  const lines = Buffer.concat(await Array.fromAsync(file.read()))
    .toString("latin1")
    .split("\n");
  const rows = lines.filter(Boolean).map((line) => line.split(":"));
  const text = (): Buffer => Buffer.from(rows.map((row) => `${row.join(":")}\n`).join(""), "latin1");
  return { rows, save: () => guest.files.write(path, [text()], { owner: file.status }) };
}

/** Adds the row unless one has its name, and gives the one that does. */
async function addRow(guest: Guest, path: string, row: (rows: string[][]) => string[]): Promise<string[] | undefined> {
  const table = await openTable(guest, path);
  if (!table) return undefined;
  const wanted = row(table.rows);
  const present = table.rows.find(([name]) => name === wanted[0]);
  if (present) return present;
  table.rows.push(wanted);
  await table.save();
  return wanted;
}

function freeId(rows: string[][]): string {
  const taken = new Set(rows.map((row) => Number(row[2])));
  let id = FIRST_ID;
  while (taken.has(id)) id++;
  return String(id);
}

/** Gives a user that is missing a group, a home and a shell. A number needs no account. */
export async function ensureUser(guest: Guest, spelling: string): Promise<void> {
  const [name] = spelling.split(":");
  const isKnown = await guest.user(name).catch((error) => {
    if (codeOf(error) !== "UNKNOWN_USER") throw error;
  });
  if (isKnown) return;
  if (!USER_NAME.test(name)) throw new RuntimeError("BAD_REQUEST", `${JSON.stringify(name)} cannot name a user.`);
  if (!(await exists(guest, "/etc/passwd")))
    await writeText(guest, "/etc/passwd", "root:x:0:0:root:/root:/bin/sh\n", 0o644);
  if (!(await exists(guest, "/etc/group"))) await writeText(guest, "/etc/group", "root:x:0:\n", 0o644);
  const home = `/home/${name}`;
  const shell = (await exists(guest, "/bin/bash")) ? "/bin/bash" : "/bin/sh";
  const gid = (await addRow(guest, "/etc/group", (rows) => [name, "x", freeId(rows), ""]))?.[2] ?? "0";
  await addRow(guest, "/etc/passwd", (rows) => [name, "x", freeId(rows), gid, "", home, shell]);
  await addRow(guest, "/etc/shadow", () => [name, "*", "", "0", "99999", "7", "", "", ""]);
  await addRow(guest, "/etc/gshadow", () => [name, "!", "", ""]);

  const owner: Owner = (await guest.user(name)).account;
  await guest.files.makeDirectory("/home", { uid: 0, gid: 0 });
  const isNew = await guest.files.makeDirectory(home, owner);
  if (isNew && (await exists(guest, "/etc/skel")))
    await writeEntries(guest, stageEntries(guest, ["/etc/skel"]), { destination: home, owner });
}

/** What E2B gives every template: `user`, who may use sudo, and a few tools. It gives a warning for what it cannot add. */
export async function provision(guest: Guest, given: CommandOptions): Promise<string[]> {
  const options = { ...given, user: "root", cwd: "/", timeoutMs: INSTALL_MS };
  const outcome = await ifExists(runCommand(guest, ["/bin/sh", "-c", INSTALL], options));
  await ensureUser(guest, "user");
  await writeText(guest, "/etc/sudoers.d/user", "user ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440);
  const listed = /^Missing:(.*)$/m.exec(outcome?.tail ?? "")?.[1].split(" ") ?? TOOLS;
  const missing = TOOLS.filter((tool) => listed.includes(tool));
  if (missing.length === 0) return [];
  const reason = outcome ? "the image has no package manager, or it reached no repository" : "the image has no shell";
  return [`Could not add ${missing.join(", ")}: ${reason}. Building without the cache tries again.`];
}
