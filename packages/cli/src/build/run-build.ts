import { open, stat } from "node:fs/promises";
import { request as httpRequest, type IncomingMessage } from "node:http";
import { request as httpsRequest } from "node:https";
import { basename, dirname, join } from "node:path";
import { json } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { constants, createZstdCompress } from "node:zlib";
import { findCredentials, parseImageReference, resolveAccess } from "@varve/oci-lazy/client";
import { type ShapeFlags, withAbsolutePath } from "../arguments.ts";
import { type BuildAddress, followBuild } from "../builds.ts";
import { Client, segment } from "../client.ts";
import { CliError } from "../errors.ts";
import { printable } from "../listing.ts";
import { printJson } from "../output.ts";
import { type Archive, Context } from "./context.ts";
import { DOCKERFILE_BYTES_MAX, parseDockerfile } from "./dockerfile.ts";
import { type Inspected, translate } from "./translate.ts";

export interface BuildFlags extends ShapeFlags {
  readonly name?: string;
  readonly file?: string;
  readonly tag?: string[];
  readonly target?: string;
  readonly buildArg?: Record<string, string>;
  readonly startCmd?: string;
  readonly readyCmd?: string;
  readonly cache: boolean;
  readonly detach?: boolean;
  readonly dryRun?: boolean;
}

async function readDockerfile(path: string): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  try {
    await using file = path === "-" ? undefined : await open(path);
    for await (const chunk of file?.createReadStream({ autoClose: false }) ?? process.stdin) {
      chunks.push(chunk);
      bytes += chunk.length;
      if (bytes > DOCKERFILE_BYTES_MAX) break;
    }
  } catch (cause) {
    throw new CliError(`Cannot read ${path} (${(cause as NodeJS.ErrnoException).code}). Name the Dockerfile with -f.`, {
      cause,
    });
  }
  if (bytes > DOCKERFILE_BYTES_MAX)
    throw new CliError(`${path} is over 1 MiB. Move long scripts to files, and COPY them.`);
  return Buffer.concat(chunks);
}

/** What `docker login` has kept for the image's registry. */
async function loginFor(image: string): Promise<{ type: "registry"; username: string; password: string } | undefined> {
  const reference = parseImageReference(image);
  if (reference.transport !== "docker") return undefined;
  const { registry, repository } = reference;
  const found = await findCredentials(resolveAccess(registry).authFile ?? "", registry, repository);
  return found && "password" in found ? { type: "registry", ...found } : undefined;
}

/** A login leaves this machine only for an image that cannot be read without it. */
async function inspect(client: Client, name: string): Promise<Inspected> {
  const image = withAbsolutePath(name);
  const ask = async (login?: Awaited<ReturnType<typeof loginFor>>): Promise<Inspected> => {
    type Answer = Omit<Inspected, "from"> & { template?: string };
    const { template, ...config } = await client.call<Answer>("POST", "/varve/origins", { from: image, login });
    return { ...config, from: template ? { template } : { image, login } };
  };
  try {
    return await ask();
  } catch (error) {
    const login = error instanceof CliError && error.status === 422 && (await loginFor(image));
    if (login) return ask(login);
    throw error;
  }
}

async function upload(client: Client, { templateID }: BuildAddress, archive: Archive): Promise<void> {
  const path = `/templates/${segment(templateID)}/files/${archive.key}`;
  const { present, url } = await client.call<{ present: boolean; url: string }>("GET", path);
  if (present) return;
  const { pathname, search } = new URL(url);
  const options = { method: "PUT", path: client.url.pathname.replace(/\/$/, "") + pathname + search, ca: client.ca };
  const request = (client.url.protocol === "https:" ? httpsRequest : httpRequest)(client.url, options);
  const answer = new Promise<IncomingMessage>((resolve, reject) =>
    request.once("response", resolve).on("error", reject),
  );
  const refusal = async (): Promise<void> => {
    const response = await answer;
    if (response.statusCode === 204) return void response.resume();
    const body = (await json(response).catch(() => ({}))) as { message?: string };
    request.destroy();
    throw new CliError(body.message ?? `The server answered ${response.statusCode} to the upload of the context.`);
  };
  const compressor = createZstdCompress({ params: { [constants.ZSTD_c_compressionLevel]: 1 } });
  const sending = archive.isCompressed
    ? pipeline(archive.bytes(), request)
    : pipeline(archive.bytes(), compressor, request);
  await Promise.all([sending, refusal()]);
}

export async function runBuild(given: string, flags: BuildFlags): Promise<void> {
  const { name, tag: tags, target, buildArg: buildArguments = {}, startCmd, readyCmd } = flags;
  if (name === undefined && !flags.dryRun) throw new CliError("Name the template with --name.");
  const stats = await stat(given).catch((cause) => {
    throw new CliError(`The context ${given} cannot be read (${cause.code}).`, { cause });
  });
  const directory = stats.isDirectory() ? given : dirname(given);
  const path = flags.file ?? (stats.isDirectory() ? join(given, "Dockerfile") : given);
  const dockerfile = parseDockerfile(path === "-" ? "Dockerfile" : basename(path), await readDockerfile(path));
  const context = await Context.open(directory, path);
  let connected: Client | undefined;
  const connect = (): Client => (connected ??= new Client());
  const { plan, archives, warnings } = await translate(dockerfile, {
    context,
    buildArguments,
    target,
    inspect: (name) => inspect(connect(), name),
  });
  for (const warning of warnings) console.error(`warning: ${printable(warning)}`);
  const body = {
    stages: plan.stages,
    startCommand: startCmd ?? plan.startCommand,
    // A health check is for the Dockerfile's own command.
    readyCommand: readyCmd ?? (startCmd === undefined ? plan.readyCommand : undefined),
    force: !flags.cache,
  };
  if (flags.dryRun) {
    const stages = body.stages.map(({ from, steps }) => ({ from: { ...from, login: undefined }, steps }));
    return printJson({ ...body, stages });
  }

  const client = connect();
  const shape = { cpuCount: flags.cpu, memoryMB: flags.memory, diskSizeMB: flags.diskSize };
  const build = await client.call<BuildAddress>("POST", "/v3/templates", { name, tags, ...shape });
  for (const archive of archives.values()) await upload(client, build, archive);
  await client.call("POST", `/varve/templates/${segment(build.templateID)}/builds/${segment(build.buildID)}`, body);
  if (!flags.detach) {
    await followBuild(client, build).catch((error: Error) => {
      const isCmd = startCmd === undefined && plan.startCommand && error.message.includes("The start command");
      throw isCmd
        ? new CliError(`${error.message}\nThat is the Dockerfile's CMD. To start nothing, pass --start-cmd ''.`)
        : error;
    });
  }
  console.log(build.templateID);
}
