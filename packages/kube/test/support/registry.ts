import { mkdtempDisposable, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { busybox } from "../../../../test/support/layers.ts";
import { output } from "../../../../test/support/run.ts";
import { startRegistry } from "../../../oci-lazy/test/support/registry.ts";

const LOGIN = { username: "puller", password: "open:sesame" };

/** A registry that wants a login, with one image: BusyBox, whose entry point is `sh -c`. */
export class TestRegistry implements AsyncDisposable {
  readonly host: string;
  readonly #cleanup: AsyncDisposableStack;

  private constructor(host: string, cleanup: AsyncDisposableStack) {
    this.host = host;
    this.#cleanup = cleanup;
  }

  static async start(): Promise<TestRegistry> {
    await using undo = new AsyncDisposableStack();
    const cleanup = undo.use(new AsyncDisposableStack());
    const directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-images-"))).path;
    const [path, authFile, layout] = ["htpasswd", "auth.json", "image"].map((name) => join(directory, name));
    await writeFile(path, await output("htpasswd", ["-Bin", LOGIN.username], { input: LOGIN.password }));
    const { host } = cleanup.use(await startRegistry({ auth: { htpasswd: { realm: "r", path } } }));
    const registry = new TestRegistry(host, cleanup);
    const cmd = ["echo from the image >/tmp/started; exec busybox sleep 1000"];
    await writeOciLayout(layout, {
      layers: [busybox()],
      config: { env: ["FROM_IMAGE=yes"], entrypoint: ["sh", "-c"], cmd },
    });
    await writeFile(authFile, registry.dockerConfig);
    await output("skopeo", [
      "copy",
      "--dest-tls-verify=false",
      "--authfile",
      authFile,
      `oci:${layout}`,
      `docker://${registry.image}`,
    ]);
    undo.move();
    return registry;
  }

  get image(): string {
    return `${this.host}/private/box:1`;
  }

  get dockerConfig(): string {
    return JSON.stringify({ auths: { [this.host]: { auth: btoa(`${LOGIN.username}:${LOGIN.password}`) } } });
  }

  /** A manifest of the Secret `pull`. */
  get pullSecret(): string {
    const fields = { type: "kubernetes.io/dockerconfigjson", stringData: { ".dockerconfigjson": this.dockerConfig } };
    return JSON.stringify({ apiVersion: "v1", kind: "Secret", metadata: { name: "pull" }, ...fields });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#cleanup.disposeAsync();
  }
}
