import { createPrivateKey, X509Certificate } from "node:crypto";
import { readFile } from "node:fs/promises";
import type { Server } from "node:https";
import { createSecureContext } from "node:tls";
import { RuntimeError } from "@varve/runtime";
import type { Logger } from "pino";

const RENEWAL_CHECK_MS = 5000;

/** Paths of PEM files. The first has the server's certificate, and then any chain. */
export interface TlsFiles {
  readonly certificate: string;
  readonly key: string;
}

interface Pair {
  readonly cert: string;
  readonly key: string;
}

function unusable(what: string, cause: unknown, mend: string): RuntimeError {
  const { reason, message } = cause as Error & { reason?: string };
  return new RuntimeError("BAD_REQUEST", `Cannot use ${what}: ${reason ?? message}. ${mend}`, { cause });
}

async function readPair(files: TlsFiles): Promise<Pair> {
  const read = (flag: string, path: string): Promise<string> =>
    readFile(path, "utf8").catch((cause) => Promise.reject(unusable(flag, cause, "Check the path.")));
  return { cert: await read("--tls-cert", files.certificate), key: await read("--tls-key", files.key) };
}

function check(pair: Pair): void {
  try {
    createSecureContext(pair);
    // OpenSSL takes a key of another type for that of a second certificate.
    if (!new X509Certificate(pair.cert).checkPrivateKey(createPrivateKey(pair.key)))
      throw new Error("key values mismatch");
  } catch (cause) {
    throw unusable("--tls-cert and --tls-key", cause, "Give a PEM certificate and its own key, with no passphrase.");
  }
}

/** A server's certificate, which is replaced when its files are. */
export class Certificate {
  readonly #files: TlsFiles;
  #pair: Pair;
  #server: Server | undefined;

  private constructor(files: TlsFiles, pair: Pair) {
    this.#files = files;
    this.#pair = pair;
  }

  static async read(files: TlsFiles): Promise<Certificate> {
    const pair = await readPair(files);
    check(pair);
    return new Certificate(files, pair);
  }

  secure(server: Server): Server {
    server.setSecureContext(this.#pair);
    this.#server = server;
    return server;
  }

  /** Takes up renewals until disposed of, and warns of a certificate that sandboxes' hosts cannot use. */
  follow(domain: string, logger: Logger): Disposable {
    const host = domain.replace(/:\d+$/, "");
    const warnIfUnfit = (): void => {
      const certificate = new X509Certificate(this.#pair.cert);
      if (certificate.validToDate < new Date()) logger.warn(`The TLS certificate expired on ${certificate.validTo}.`);
      if (certificate.checkHost(`80-sandbox.${host}`)) return;
      logger.warn(
        `The TLS certificate does not cover *.${host}, so clients will refuse sandboxes' hosts. See --domain.`,
      );
    };
    let problem: string | undefined;
    const renew = async (): Promise<void> => {
      const pair = await readPair(this.#files);
      if (pair.cert === this.#pair.cert && pair.key === this.#pair.key) return;
      check(pair);
      this.#server?.setSecureContext(pair);
      [this.#pair, problem] = [pair, undefined];
      logger.info("The TLS certificate was replaced.");
      warnIfUnfit();
    };
    const report = ({ message }: Error): void => {
      if (message !== problem) logger.warn(`${message} The earlier certificate stays in use.`);
      problem = message;
    };
    warnIfUnfit();
    return setInterval(() => renew().catch(report), RENEWAL_CHECK_MS).unref();
  }
}
