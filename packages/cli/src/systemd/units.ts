// Three units, so that the server can stop without its VMs, and the VMs are paused while the server still runs.
// They start in the order below, and stop in the opposite one.
import { CliError } from "../errors.ts";

export const VMS_UNIT = "varve-vms.service";
export const SERVER_UNIT = "varve.service";
export const SANDBOXES_UNIT = "varve-sandboxes.service";
export const ENVIRONMENT_FILE = "/etc/varve/varve.env";
export const MARK = "# Written by 'varve install', which replaces it.";

export interface UnitPlan {
  /** What runs `varve`. */
  readonly command: readonly string[];
  readonly dataDirectory: string;
  /** What must be mounted before the server starts, and until its sandboxes are paused. */
  readonly otherDirectories: readonly string[];
}

function quoted(word: string): string {
  if (/\p{Cc}/u.test(word)) throw new CliError(`A unit cannot name ${JSON.stringify(word)}. Use a plainer path.`);
  return /^[\w/.@=:+-]+$/.test(word) ? word : `"${word.replace(/["\\]/g, "\\$&").replaceAll("%", "%%")}"`;
}

/** The colon keeps systemd from expanding variables. */
const commandLine = (words: readonly string[]): string => `:${words.map(quoted).join(" ")}`;

/** A configuration file that has been broken since the start must not cost the sandboxes. */
const STOP_SCRIPT = [
  'if "$@" stop --show-config >/dev/null; then exec "$@" stop --wait; fi',
  'exec "$@" stop --wait --config /dev/null --data-dir "$0"',
].join("; ");

export function unitsFor({ command, dataDirectory, otherDirectories }: UnitPlan): Record<string, string> {
  const head = `${MARK} Use 'systemctl edit' for changes.\n[Unit]`;
  const asServer = `SyslogIdentifier=varve
Environment=VARVE_CGROUP_PARENT=/system.slice/${VMS_UNIT}
EnvironmentFile=-${ENVIRONMENT_FILE}
LimitNOFILE=1048576
TasksMax=infinity
# When memory runs out the kernel takes a VM first.
OOMScoreAdjust=-500
OOMPolicy=continue
# The block daemon serves running sandboxes' disks and memory, and outlives whoever started it. They share mounts, so
# there can be no PrivateTmp=, ProtectSystem= or the like.
KillMode=process`;

  const vms = `${head}
Description=Varve's virtual machines
Wants=network-online.target
# So these are still there while sandboxes are paused.
After=network-online.target remote-fs.target etcd.service
RequiresMountsFor=${[dataDirectory, ...otherDirectories].map(quoted).join(" ")}

[Service]
Type=exec
# It holds the cgroup that VMs go below. Below the server's own, they would keep systemd before 254 from restarting it.
ExecStart=/bin/sleep infinity
Delegate=yes
TasksMax=infinity
OOMScoreAdjust=-1000
OOMPolicy=continue
`;

  const server = `${head}
Description=Varve's server
BindsTo=${VMS_UNIT}
After=${VMS_UNIT}
Wants=${SANDBOXES_UNIT}
StartLimitIntervalSec=0

[Service]
Type=notify
NotifyAccess=all
ExecStart=${commandLine([...command, "serve"])}
# A first start may have to make the base image.
TimeoutStartSec=30min
Restart=on-failure
RestartSec=2
${asServer}

[Install]
WantedBy=multi-user.target
`;

  const sandboxes = `${head}
Description=Varve's sandboxes, which are paused when this stops
BindsTo=${VMS_UNIT}
After=${VMS_UNIT} ${SERVER_UNIT}

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStop=${commandLine(["/bin/sh", "-c", STOP_SCRIPT, dataDirectory, ...command])}
TimeoutStopSec=20min
${asServer}
`;
  return { [VMS_UNIT]: vms, [SERVER_UNIT]: server, [SANDBOXES_UNIT]: sandboxes };
}
