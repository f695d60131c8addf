import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { output } from "./run.ts";

const REQUEST = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost -keyout - -out -";
const NAMES = "subjectAltName=DNS:localhost,DNS:*.localhost,DNS:*.sandboxes.test,IP:127.0.0.1";

/** Makes a certificate for loopback that is its own authority. `pem` has both it and its key. */
export async function selfSignedPem() {
  const pem = `${await output("openssl", [...REQUEST.split(" "), "-addext", NAMES])}\n`;
  const [key, cert] = pem.split(/(?=-----BEGIN CERTIFICATE)/);
  return { pem, cert, key };
}

/** The same, also as the files `NAME.pem` and `NAME.key`. */
export async function selfSigned(directory: string, name = "tls") {
  const [certFile, keyFile] = [join(directory, `${name}.pem`), join(directory, `${name}.key`)];
  const { cert, key } = await selfSignedPem();
  await Promise.all([writeFile(certFile, cert), writeFile(keyFile, key, { mode: 0o600 })]);
  return { certFile, keyFile, cert, key };
}
