import { type ChildProcess, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtemp, readdir, readFile, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, relative } from "node:path";
import { setTimeout } from "node:timers/promises";
import { CreateBucketCommand, PutObjectCommand, S3Client } from "@aws-sdk/client-s3";
import { freePort } from "../../packages/oci-lazy/test/support/registry.ts";
import { seedRepository } from "./server.ts";

const PROGRAM = join(process.env.VARVE_CACHE_DIR ?? "", "tools/bin/minio");
const START_MS = 60_000;
export const BUCKET = "varve";

/** Says why the S3 tests cannot run, if they cannot. In CI that is a failure. */
export function whyNoMinio(): string | undefined {
  if (existsSync(PROGRAM)) return undefined;
  const reason = "MinIO is missing. Install micromamba, and run 'npm test' again.";
  if (process.env.CI === "true") throw new Error(reason);
  return reason;
}

/** A real S3 server on loopback, with one bucket. */
export class Minio implements AsyncDisposable {
  readonly port: number;
  readonly credentials = { accessKeyId: "varve-test", secretAccessKey: randomBytes(16).toString("hex") };
  readonly client: S3Client;
  readonly #directory: string;
  #child: ChildProcess | undefined;

  private constructor(directory: string, port: number) {
    this.#directory = directory;
    this.port = port;
    const { endpoint, credentials } = this;
    this.client = new S3Client({ endpoint, credentials, region: "us-east-1", forcePathStyle: true });
  }

  static async start(): Promise<Minio> {
    await using undo = new AsyncDisposableStack();
    const minio = undo.use(new Minio(await mkdtemp(join(tmpdir(), "varve-minio-")), await freePort()));
    await minio.launch();
    await minio.client.send(new CreateBucketCommand({ Bucket: BUCKET }));
    undo.move();
    return minio;
  }

  get endpoint(): string {
    return `http://127.0.0.1:${this.port}`;
  }

  /** Keeps the AWS SDK from looking for credentials anywhere else. */
  get env(): Record<string, string> {
    const { accessKeyId, secretAccessKey } = this.credentials;
    return {
      AWS_ACCESS_KEY_ID: accessKeyId,
      AWS_SECRET_ACCESS_KEY: secretAccessKey,
      AWS_EC2_METADATA_DISABLED: "true",
    };
  }

  /** For `--repository`. */
  repository(prefix: string, port = this.port): string {
    return `s3://${BUCKET}/${prefix}?endpoint=http://127.0.0.1:${port}`;
  }

  /** Puts a repository that has only `base` at `prefix`. */
  async seed(prefix: string): Promise<void> {
    const copy = join(this.#directory, "seed");
    await seedRepository(copy);
    for (const file of await readdir(copy, { recursive: true, withFileTypes: true })) {
      if (!file.isFile()) continue;
      const path = join(file.parentPath, file.name);
      const object = { Bucket: BUCKET, Key: `${prefix}/${relative(copy, path)}`, Body: await readFile(path) };
      await this.client.send(new PutObjectCommand(object));
    }
    await rm(copy, { recursive: true });
  }

  async launch(): Promise<void> {
    if (this.#child?.exitCode === null && this.#child.signalCode === null) return;
    const args = [
      "server",
      "--quiet",
      "--address",
      `127.0.0.1:${this.port}`,
      "--certs-dir",
      join(this.#directory, "certs"),
    ];
    const child = spawn(PROGRAM, [...args, join(this.#directory, "data")], {
      env: {
        HOME: this.#directory,
        MINIO_ROOT_USER: this.credentials.accessKeyId,
        MINIO_ROOT_PASSWORD: this.credentials.secretAccessKey,
        MINIO_BROWSER: "off",
        MINIO_UPDATE: "off",
        MINIO_CALLHOME_ENABLE: "off",
        // Lets it use a folder on the root disk, and take less memory.
        MINIO_CI_CD: "1",
      },
      stdio: "ignore",
    });
    this.#child = child;
    for (
      const startedAt = Date.now();
      child.exitCode === null && Date.now() - startedAt < START_MS;
      await setTimeout(50)
    ) {
      if ((await fetch(`${this.endpoint}/minio/health/cluster`).catch(() => undefined))?.ok) return;
    }
    throw new Error("MinIO did not start.");
  }

  /** An outage, until the next `launch`. */
  async stop(): Promise<void> {
    const child = this.#child;
    if (child?.exitCode !== null || child.signalCode !== null) return;
    child.kill("SIGKILL");
    await once(child, "exit");
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.client.destroy();
    await this.stop();
    await rm(this.#directory, { recursive: true, force: true });
  }
}
