// Starts an image's systemd as PID 1. agent/init.c is the guest's half of this.
import { RuntimeError } from "../errors.ts";
import { Batch, structure } from "../guest/batch.ts";
import type { Channel } from "../guest/channel.ts";
import type { ProcessDefaults } from "../guest/defaults.ts";
import type { Guest } from "../guest/guest.ts";
import { STAT_BYTES, SYS } from "../guest/linux.ts";
import { setHostname } from "../guest/machine.ts";

const INIT_VARIABLE = "VARVE_INIT";
const INIT_LINK = "/run/varve/init";
const SYSTEMD_PATHS = ["/lib/systemd/systemd", "/usr/lib/systemd/systemd"];
const SIGUSR1 = 10;
/** Services that take longer go on starting, and a template's ready command can wait for them. */
const START_MS = 90_000;

const MASKED_UNITS = [
  // The host sets the guest's network and clock.
  ...["systemd-networkd.service", "systemd-networkd.socket", "systemd-networkd-wait-online.service"],
  ...["systemd-resolved.service", "systemd-timesyncd.service", "NetworkManager.service", "networking.service"],
  // It would load drivers that a guest seldom needs, and the kernel loads them when it does.
  "modprobe@.service",
  // Nobody is at the console.
  ...["getty.target", "systemd-firstboot.service"],
  // Every sandbox of a template would find these overdue, and run them at once.
  ...["apt-daily", "apt-daily-upgrade", "dpkg-db-backup", "e2scrub_all", "fstrim", "man-db"].map(
    (name) => `${name}.timer`,
  ),
];
/** The second empties /tmp at each boot, though the image may have put files there. */
const MASKS = [...MASKED_UNITS.map((unit) => `/run/systemd/system/${unit}`), "/run/tmpfiles.d/tmp.conf"];

const AWAIT_START = `until [ -S /run/systemd/private ]; do sleep 0.2; done
while case $(systemctl is-system-running --wait) in running | degraded | maintenance) false ;; esac; do sleep 0.2; done`;

function wantsSystemd({ env }: ProcessDefaults): boolean {
  const init = env[INIT_VARIABLE];
  if (!init || init === "systemd") return Boolean(init);
  throw new RuntimeError("BAD_REQUEST", `${INIT_VARIABLE} is "${init}". Set it to "systemd", or leave it empty.`);
}

/** For the kernel's command line, given the image's own defaults. With them the agent leaves PID 1 free. */
export function initArguments(defaults: ProcessDefaults): string[] {
  return wantsSystemd(defaults) ? [`${INIT_VARIABLE}=systemd`] : [];
}

/** Gives nothing if the agent is PID 1, as it is without `initArguments`. */
async function findSystemd(channel: Channel): Promise<string | undefined> {
  const batch = new Batch();
  const agent = batch.call(SYS.getpid, []);
  const stats = SYSTEMD_PATHS.map((path) => batch.call(SYS.stat, [path, structure(STAT_BYTES)], { tolerate: "any" }));
  const results = await channel.run(batch);
  if (results.value(agent) === 1) return undefined;
  const found = SYSTEMD_PATHS.find((_, index) => results.succeeded(stats[index]));
  if (found) return found;
  throw new RuntimeError(
    "BAD_REQUEST",
    `The image sets ${INIT_VARIABLE}=systemd, but has no ${SYSTEMD_PATHS[0]}. Install systemd before setting it.`,
  );
}

/** Once in each boot. Waits until systemd has started the image's services. */
export async function startInit(guest: Guest, channel: Channel, hostname: string): Promise<void> {
  const systemd = await findSystemd(channel);
  if (!systemd) return;
  const starting = new Batch();
  for (const path of ["/run/varve", "/run/systemd", "/run/systemd/system", "/run/tmpfiles.d"]) {
    starting.call(SYS.mkdir, [path, 0o755], { tolerate: "any" });
  }
  for (const path of MASKS) starting.call(SYS.symlink, ["/dev/null", path], { subject: path });
  starting.call(SYS.symlink, [systemd, INIT_LINK], { subject: INIT_LINK });
  starting.call(SYS.kill, [1, SIGUSR1]);
  await channel.run(starting);

  await guest.run(["/bin/sh", "-c", AWAIT_START], { user: "0", cwd: "/", timeoutMs: START_MS });
  // systemd has set the image's /etc/hostname.
  const naming = new Batch();
  setHostname(naming, hostname);
  await channel.run(naming);
}
