import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { output } from "./run.ts";

/** Makes a certificate for loopback that is its own authority. Gives its files, and their PEM. */
export async function selfSigned(directory: string) {
  const [certFile, keyFile] = [join(directory, "tls.pem"), join(directory, "tls.key")];
  const request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost";
  const names = ["-addext", "subjectAltName=DNS:localhost,DNS:*.localhost,IP:127.0.0.1"];
  await output("openssl", [...request.split(" "), ...names, "-keyout", keyFile, "-out", certFile]);
  return { certFile, keyFile, cert: await readFile(certFile, "utf8"), key: await readFile(keyFile, "utf8") };
}
