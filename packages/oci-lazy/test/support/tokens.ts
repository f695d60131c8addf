import { sign, X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { run } from "./programs.ts";
import { serve } from "./proxy.ts";

export const LOGIN = { username: "builder", password: "pass:wörd" };
export const BASIC = `Basic ${Buffer.from(`${LOGIN.username}:${LOGIN.password}`).toString("base64")}`;
export const REFRESH_TOKEN = "refresh-me";

/** Makes a certificate for 127.0.0.1 that is its own authority. */
export async function makeCertificate(directory: string): Promise<{ certificate: string; key: string }> {
  const [certificate, key] = [join(directory, "own.crt"), join(directory, "own.key")];
  const subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"];
  await run("openssl", [
    "req",
    "-x509",
    "-newkey",
    "rsa:2048",
    "-nodes",
    ...subject,
    "-out",
    certificate,
    "-keyout",
    key,
  ]);
  return { certificate, key };
}

/** Issues tokens that `docker-registry` accepts. Anybody may pull from `public/`. */
export class TokenServer {
  issued = 0;
  /** What the answer says of a token's life, in seconds. */
  expiresIn = 300;
  /** The `auth` section of the registry's configuration. */
  auth = {};

  static async start(directory: string): Promise<TokenServer> {
    const { certificate, key } = await makeCertificate(directory);
    const chain = [new X509Certificate(readFileSync(certificate)).raw.toString("base64")];
    const encode = (part: object): string => Buffer.from(JSON.stringify(part)).toString("base64url");
    const server = new TokenServer();
    const host = await serve(async (request, response) => {
      const form = new URLSearchParams(request.method === "POST" ? await text(request) : request.url?.split("?")[1]);
      const known = request.headers.authorization === BASIC || form.get("refresh_token") === REFRESH_TOKEN;
      if (!known && request.headers.authorization) return void response.writeHead(401).end();
      const access = form
        .getAll("scope")
        .flatMap((list) => list.split(" "))
        .map((scope) => {
          const [type, name, actions] = scope.split(":");
          return { type, name, actions: known ? actions.split(",") : name.startsWith("public/") ? ["pull"] : [] };
        });
      const claims = { iss: "test", aud: form.get("service"), exp: 2 ** 31, jti: String(++server.issued), access };
      const body = `${encode({ typ: "JWT", alg: "RS256", x5c: chain })}.${encode(claims)}`;
      const token = `${body}.${sign("sha256", Buffer.from(body), readFileSync(key)).toString("base64url")}`;
      const field = request.method === "POST" ? "access_token" : "token";
      response.end(JSON.stringify({ [field]: token, expires_in: server.expiresIn }));
    });
    server.auth = {
      token: { realm: `http://${host}/token`, service: "registry", issuer: "test", rootcertbundle: certificate },
    };
    return server;
  }
}
