import { type ChildProcess, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdtemp, readdir, readFile, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, relative } from "node:path";
import { CreateBucketCommand, PutObjectCommand, S3Client } from "@aws-sdk/client-s3";
import { freePort } from "../../packages/oci-lazy/test/support/registry.ts";
import { end } from "./run.ts";
import { seedRepository } from "./server.ts";
import { tool, untilHealthy, whyMissing } from "./tools.ts";

export const BUCKET = "varve";

export const whyNoMinio = (): string | undefined => whyMissing("minio");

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
    const child = spawn(tool("minio"), [...args, join(this.#directory, "data")], {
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
    await untilHealthy(child, `${this.endpoint}/minio/health/cluster`);
  }

  /** An outage, until the next `launch`. */
  async stop(): Promise<void> {
    await end(this.#child, "SIGKILL");
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.client.destroy();
    await this.stop();
    await rm(this.#directory, { recursive: true, force: true });
  }
}
