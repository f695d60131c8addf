// How the commands that need no server reach an image.
import type { ImageOptions, RegistryAccess } from "@varve/oci-lazy";
import type { Command } from "commander";
import { collectEach } from "./arguments.ts";
import { interruptible } from "./interruptible.ts";

export interface SourceFlags {
  readonly platform?: string;
  readonly authfile?: string;
  readonly creds?: string;
  readonly mirror?: string[];
  readonly certDir?: string;
  readonly plainHttp?: boolean;
  readonly json?: boolean;
}

export function withSourceOptions(command: Command): Command {
  return command
    .option("--platform <os/arch>", "by default this machine's")
    .option("--authfile <file>", "logins, as in Docker's config.json")
    .option("--creds <user:password>", "the login for the source")
    .option("--mirror <url>", "a registry to try first (repeatable)", collectEach)
    .option("--cert-dir <dir>", "holds HOST[:PORT]/ca.crt, as Docker's certs.d does")
    .option("--plain-http", "allow registries without TLS beyond loopback");
}

export function registryAccessOf({ creds, authfile, mirror, certDir, plainHttp }: SourceFlags): RegistryAccess {
  const [username, ...password] = creds?.split(":") ?? [];
  const credentials = creds ? { username, password: password.join(":") } : undefined;
  return { credentials, authFile: authfile, mirrors: mirror, certificateDirectory: certDir, plainHttp };
}

export function withSource<T>(flags: SourceFlags, work: (options: ImageOptions) => Promise<T>): Promise<T> {
  return interruptible((signal, progress) =>
    work({
      platform: flags.platform,
      access: registryAccessOf(flags),
      signal,
      onProgress: ({ label, doneBytes, totalBytes }) => progress.update(label, doneBytes, totalBytes),
    }),
  );
}
