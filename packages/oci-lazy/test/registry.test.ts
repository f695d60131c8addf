import { once } from "node:events";
import { copyFileSync, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { type AddressInfo, connect, createServer } from "node:net";
import { setTimeout } from "node:timers/promises";
import { afterAll, afterEach, beforeAll, beforeEach, describe, expect, test, vi } from "vitest";
import {
  convertImage,
  ImageError,
  inspectImage,
  LayerOpener,
  prepareImage,
  type RegistryAccess,
  withoutSecrets,
} from "../src/index.ts";
import { Endpoint } from "../src/registry/endpoint.ts";
import type { Response, Transport } from "../src/registry/transport.ts";
import { failure, Layout, noise, scratch } from "./support/files.ts";
import { lacks, run } from "./support/programs.ts";
import { FaultyProxy, serve } from "./support/proxy.ts";
import { freePort, type Registry, startRegistry } from "./support/registry.ts";
import { CountingStore } from "./support/stores.ts";
import { file } from "./support/tar.ts";
import { BASIC, LOGIN, makeCertificate, REFRESH_TOKEN, TokenServer } from "./support/tokens.ts";
import { layoutOf } from "./support/trees.ts";

const HASTY = { retry: { deadlineMs: 3000 } };
const skopeo = (...args: string[]): Promise<string> => run("skopeo", ["--insecure-policy", ...args]);

function authFileOf(config: object): string {
  const path = scratch()("config.json");
  writeFileSync(path, JSON.stringify(config));
  return path;
}

describe.skipIf(lacks("docker-registry", "skopeo", "htpasswd", "openssl"))("registries", () => {
  /** It holds `public/app` and `private/app`, which skopeo pushed. Others share its storage. */
  let open: Registry;
  let layerDigest: string;

  beforeAll(async () => {
    open = await startRegistry();
  });
  afterAll(() => open[Symbol.asyncDispose]());
  afterEach(() => void vi.unstubAllEnvs());
  beforeEach(async () => {
    for (const name of ["REGISTRY_AUTH_FILE", "VARVE_REGISTRY_MIRRORS", "VARVE_PLAIN_HTTP"]) vi.stubEnv(name, "");
    vi.stubEnv("DOCKER_CONFIG", scratch()());
    if (layerDigest) return;
    const source = `oci:${await layoutOf([file("data", noise(400_000))], [file("top")])}:test`;
    for (const name of ["public/app", "private/app"])
      await skopeo("copy", "--dest-tls-verify=false", source, `docker://${open.host}/${name}`);
    layerDigest = (await inspectImage(`${open.host}/public/app`)).layers[0].digest;
  });

  async function pull(image: string, options: object = {}): Promise<string[]> {
    return (await prepareImage(image, { store: new CountingStore(), ...options })).layers.map(({ digest }) => digest);
  }

  describe("pulling", () => {
    test("reads OCI and Docker manifests and lists, by tag and by digest", async () => {
      const layout = new Layout(await layoutOf([file("a")]));
      const expected = await pull(`oci:${layout.directory}`);
      const platform = { os: "linux", architecture: process.arch === "x64" ? "amd64" : process.arch };
      const manifests = [{ ...layout.entries[0], platform }];
      layout.entries = [
        layout.add({ schemaVersion: 2, mediaType: "application/vnd.oci.image.index.v1+json", manifests }),
      ];
      for (const format of ["oci", "v2s2"]) {
        const image = `docker://${open.host}/formats`;
        await skopeo(
          "copy",
          "--all",
          "--format",
          format,
          "--dest-tls-verify=false",
          `oci:${layout.directory}`,
          `${image}:${format}`,
        );
        expect(await pull(`${image}:${format}`)).toEqual(expected);
        const { digest } = await inspectImage(`${image}:${format}`);
        expect((await inspectImage(`${image}:no-such-tag@${digest}`)).digest).toBe(digest);
        await expect(inspectImage(`${image}:${format}`, { platform: "linux/s390x" })).rejects.toMatchObject(
          failure("IMAGE_WRONG_PLATFORM"),
        );
      }
    });

    test("names a missing image and a registry that is not there", async () => {
      await expect(inspectImage(`${open.host}/public/app:none`)).rejects.toMatchObject(
        failure("IMAGE_NOT_FOUND", /app:none was not found/),
      );
      await expect(inspectImage(`127.0.0.1:${await freePort()}/app`)).rejects.toMatchObject(
        failure("IMAGE_REGISTRY", /Cannot reach/),
      );
    });

    test("downloads no layer that is converted already", async () => {
      const proxy = await FaultyProxy.start(open.host);
      const store = new CountingStore();
      for (const name of ["public/app", "private/app"]) await pull(`${proxy.host}/${name}`, { store });
      expect(proxy.count(new RegExp(layerDigest))).toBe(1);
    });

    test.each([false, true])(
      "outlasts 429s, errors and cuts (the server ignores ranges: %s)",
      async (ignoresRanges) => {
        const proxy = await FaultyProxy.start(open.host);
        proxy.handler = ({ request, response, pass }) => {
          if (ignoresRanges) delete request.headers.range;
          const attempt = proxy.log.filter((line) => line.endsWith(request.url ?? "")).length;
          if (attempt === 1)
            response.writeHead(request.url?.includes("blobs") ? 503 : 429, { "retry-after": "0" }).end();
          else pass((body) => (attempt === 2 ? body.subarray(0, body.length / 2) : body));
        };
        expect(await pull(`${proxy.host}/public/app`)).toEqual(await pull(`${open.host}/public/app`));
      },
    );

    test.each<[string, string, (body: Buffer) => Buffer, object]>([
      [
        "a damaged manifest",
        "manifests",
        (body) => body.fill(" ", body.length - 1),
        failure("IMAGE_DIGEST_MISMATCH", /manifest/),
      ],
      ["a damaged layer", "layer", (body) => body.fill(0, 10, 20), failure("IMAGE_DIGEST_MISMATCH", /damaged/)],
      [
        "a download that is always cut",
        "layer",
        (body) => body.subarray(0, 100),
        failure("REMOTE_UNAVAILABLE", /download was cut/),
      ],
    ])("names %s, and keeps nothing of it", async (_, target, tamper, error) => {
      const proxy = await FaultyProxy.start(open.host);
      proxy.handler = ({ request, pass }) =>
        pass(request.url?.includes(target === "layer" ? layerDigest : target) ? tamper : undefined);
      const store = new CountingStore();
      await expect(pull(`${proxy.host}/public/app`, { store, ...HASTY })).rejects.toMatchObject(error);
      expect(readdirSync(store.directory)).not.toContain("blobs");
    });

    test("tries mirrors first, passes over those that cannot serve, and gives them no login", async () => {
      const [origin, empty, broken, mirror] = await Promise.all([0, 1, 2, 3].map(() => FaultyProxy.start(open.host)));
      empty.handler = ({ response }) => void response.writeHead(404).end();
      broken.handler = ({ response }) => void response.writeHead(401, { "www-authenticate": "Basic" }).end();
      const mirrors = [`http://${empty.host}`, `http://${broken.host}`, `http://${mirror.host}/public`];
      await pull(`${origin.host}/app`, { access: { mirrors, credentials: LOGIN } });
      expect([origin.log, broken.log.length, broken.authorizations.size]).toEqual([[], 1, 0]);

      mirror.handler = () => {};
      vi.stubEnv("VARVE_REGISTRY_MIRRORS", `${origin.host}=http://${mirror.host}`);
      await inspectImage(`${origin.host}/public/app`, { retry: { stallMs: 1000 } });
      expect(origin.count(/manifests/)).toBeGreaterThan(0);
    });
  });

  describe("logins", () => {
    test("Basic works from options, Docker's config and credential helpers", async () => {
      const path = scratch();
      writeFileSync(path("htpasswd"), await run("htpasswd", ["-Bbn", LOGIN.username, LOGIN.password]));
      await using registry = await startRegistry({
        storage: open.storage,
        auth: { htpasswd: { realm: "r", path: path("htpasswd") } },
      });
      const inspect = (access: RegistryAccess) => inspectImage(`${registry.host}/private/app`, { access });
      await expect(inspect({})).rejects.toMatchObject(failure("IMAGE_LOGIN_REFUSED", /docker login/));
      const refusal = await inspect({ credentials: { ...LOGIN, password: "hunter2" } }).catch((error) => error);
      expect(refusal).toMatchObject(failure("IMAGE_LOGIN_REFUSED", /Check the credentials/));
      expect(refusal.message).not.toContain("hunter2");
      const { location } = (await inspect({ credentials: LOGIN })).layers[0];
      expect(location && JSON.stringify(withoutSecrets(location))).toMatch(/^(?!.*pass:).*private\/app/);

      const answer = JSON.stringify({ Username: LOGIN.username, Secret: LOGIN.password });
      const helper = (name: string, script: string): void =>
        writeFileSync(path(`docker-credential-${name}`), `#!/bin/sh\n${script}`, { mode: 0o755 });
      helper("good", `[ "$1 $(cat)" = "get ${registry.host}" ] && echo '${answer}'`);
      helper("empty", "echo credentials not found in native keychain; exit 1");
      vi.stubEnv("PATH", `${path()}:${process.env.PATH}`);
      const auth = BASIC.slice("Basic ".length);
      const configs = [
        { auths: { [`https://${registry.host}/v1/`]: { auth } } },
        { auths: { [registry.host]: { auth: btoa("a:b") }, [`${registry.host}/private`]: LOGIN } },
        { auths: { [registry.host]: {} }, credsStore: "good" },
        { credsStore: "absent", credHelpers: { [registry.host]: "good" } },
        { credsStore: "empty", auths: { [registry.host]: { auth } } },
      ];
      for (const config of configs) expect((await inspect({ authFile: authFileOf(config) })).layers).toHaveLength(2);
      await expect(inspect({ authFile: authFileOf({ credsStore: "absent" }) })).rejects.toThrow(
        /docker-credential-absent.*PATH/,
      );
      await expect(inspect({ authFile: authFileOf({ auths: { other: { auth } } }) })).rejects.toMatchObject(
        failure("IMAGE_LOGIN_REFUSED"),
      );
      writeFileSync(`${process.env.DOCKER_CONFIG}/config.json`, `{"auths": secret`);
      await expect(inspect({})).rejects.toMatchObject(failure("IMAGE_LOCAL", /^(?!.*secret).*config.json/));
    });

    test("Bearer works anonymously, with a password and with a refresh token, to pull and to push", async () => {
      const tokens = await TokenServer.start(scratch()());
      await using registry = await startRegistry({ storage: open.storage, auth: tokens.auth });
      await pull(`${registry.host}/public/app`);
      expect(tokens.issued).toBe(1);
      const image = `${registry.host}/private/app`;
      for (const access of [{}, { credentials: { ...LOGIN, password: "wrong" } }]) {
        await expect(inspectImage(image, { access })).rejects.toMatchObject(failure("IMAGE_LOGIN_REFUSED"));
      }
      await inspectImage(image, {
        access: { authFile: authFileOf({ auths: { [registry.host]: { identitytoken: REFRESH_TOKEN } } }) },
      });

      const access = { credentials: LOGIN };
      const store = new CountingStore();
      await expect(convertImage(image, `${registry.host}/private/out`, { access, store })).rejects.toMatchObject(
        failure("IMAGE_LOGIN_REFUSED"),
      );
      expect(store.produced).toBe(0);
      const { digest } = await convertImage(image, `${registry.host}/private/out`, {
        access,
        destinationAccess: access,
      });
      expect(
        await convertImage(`${registry.host}/private/out`, `${registry.host}/private/copy`, {
          access,
          destinationAccess: access,
        }),
      ).toEqual({ digest });
    });

    test("a token is renewed once for all readers, before it expires and when it is refused", async () => {
      const tokens = await TokenServer.start(scratch()());
      await using registry = await startRegistry({ storage: open.storage, auth: tokens.auth });
      const proxy = await FaultyProxy.start(registry.host);
      const { location } = (await inspectImage(`${proxy.host}/private/app`, { access: { credentials: LOGIN } }))
        .layers[0];
      await using opener = new LayerOpener();
      await using source = await opener.open(location ?? expect.unreachable());
      const newTokens = async (readers: number): Promise<number> => {
        const before = tokens.issued;
        await Promise.all(Array.from({ length: readers }, (_, at) => source.read(at, 1, Buffer.alloc(1), 0)));
        return tokens.issued - before;
      };
      tokens.expiresIn = 1;
      expect(await newTokens(1)).toBe(1);
      tokens.expiresIn = 300;
      await setTimeout(1000);
      expect([await newTokens(8), await newTokens(8)]).toEqual([1, 0]);
      const revoked = new Set(proxy.authorizations);
      proxy.handler = ({ request, pass }) => {
        if (revoked.has(request.headers.authorization ?? "")) request.headers.authorization = "Bearer revoked";
        pass();
      };
      expect(await newTokens(8)).toBe(1);
    });

    test("follow no redirect to another host, whose address is reused until it expires", async () => {
      const [front, storage] = [await FaultyProxy.start(open.host), await FaultyProxy.start(open.host)];
      let signature = 1;
      front.handler = ({ request, response, pass }) => {
        if (request.headers.authorization !== BASIC)
          response.writeHead(401, { "www-authenticate": 'Basic realm="r"' }).end();
        else if (request.url?.includes("blobs"))
          response.writeHead(307, { location: `http://${storage.host}${request.url}?s=${signature}` }).end();
        else pass();
      };
      storage.handler = ({ request, response, pass }) =>
        request.url?.endsWith(`s=${signature}`) ? pass() : void response.writeHead(403).end();
      const { location } = (await inspectImage(`${front.host}/private/app`, { access: { credentials: LOGIN } }))
        .layers[0];
      await using opener = new LayerOpener();
      await using source = await opener.open(location ?? expect.unreachable());
      for (signature of [1, 1, 1, 2, 2]) await source.read(0, 1, Buffer.alloc(1), 0);
      // One of these is the first, which had no login yet.
      expect(front.count(new RegExp(layerDigest))).toBe(3);

      const thief = await serve((_, response) => void response.end(expect.unreachable()));
      storage.handler = ({ response }) =>
        void response.writeHead(401, { "www-authenticate": `Bearer realm="http://${thief}"` }).end();
      await expect(source.read(0, 1, Buffer.alloc(1), 0)).rejects.toThrow(/401/);
      expect(storage.authorizations.size).toBe(0);
    });
  });

  describe("transport", () => {
    test("trusts a private authority only when told of it", async () => {
      const path = scratch();
      const tls = await makeCertificate(path());
      await using registry = await startRegistry({ storage: open.storage, tls });
      const access = { certificateDirectory: path("certs.d") };
      const image = `${registry.host}/public/app`;
      await expect(inspectImage(image, { access })).rejects.toMatchObject(
        failure("IMAGE_REGISTRY", /self.signed.*certs.d.*ca.crt/),
      );
      mkdirSync(path(`certs.d/${registry.host}`), { recursive: true });
      copyFileSync(tls.certificate, path(`certs.d/${registry.host}/ca.crt`));
      await convertImage(image, `${registry.host}/secure`, { access, destinationAccess: access });
    });

    test("shows a client certificate to a registry that wants one", async () => {
      const path = scratch();
      const tls = await makeCertificate(path());
      await using registry = await startRegistry({
        storage: open.storage,
        tls: { ...tls, clientcas: [tls.certificate] },
      });
      const inspect = () =>
        inspectImage(`${registry.host}/public/app`, { access: { certificateDirectory: path() }, ...HASTY });
      mkdirSync(path(registry.host));
      copyFileSync(tls.certificate, path(`${registry.host}/ca.crt`));
      await expect(inspect()).rejects.toThrow(registry.host);
      copyFileSync(tls.certificate, path(`${registry.host}/client.cert`));
      copyFileSync(tls.key, path(`${registry.host}/client.key`));
      expect((await inspect()).layers).toHaveLength(2);
    });

    test("goes through the environment's proxy, but not to loopback", async () => {
      let requests = 0;
      await using proxy = createServer((client) => {
        client.once("data", (first) => {
          requests++;
          const registry = connect(open.port, "127.0.0.1").on("error", () => {});
          if (first.toString().startsWith("CONNECT")) client.write("HTTP/1.1 200 OK\r\n\r\n");
          else registry.write(first);
          client
            .on("error", () => {})
            .pipe(registry)
            .pipe(client);
        });
      }).listen(0, "127.0.0.1");
      await once(proxy, "listening");
      vi.stubEnv("http_proxy", `http://127.0.0.1:${(proxy.address() as AddressInfo).port}`);
      vi.stubEnv("no_proxy", "");
      await inspectImage(`${open.host}/public/app`);
      expect(requests).toBe(0);
      // This spelling of loopback passes for another host.
      await inspectImage(`[::ffff:7f00:1]:${open.port}/public/app`, { access: { plainHttp: true } });
      expect(requests).toBeGreaterThan(0);
    });

    // A stand-in for the network, because no test may leave loopback.
    const [secure, plain, storage] = ["https://registry.test", "http://registry.test", "http://storage.test"];
    const closed = Object.assign(new Error("refused"), { code: "ECONNREFUSED" });
    const untrusted = new ImageError("IMAGE_REGISTRY", "self-signed");
    test.each([
      [{}, undefined, [secure], /not HTTPS/],
      [{}, closed, [secure], /refused/],
      [{ plainHttp: true }, undefined, [secure, storage], undefined],
      [{ plainHttp: true }, closed, [secure, plain, storage], undefined],
      [{ plainHttp: true }, untrusted, [secure], /self-signed/],
    ])(
      "with %j and TLS failing by %s, uses plain HTTP only by choice and need",
      async (access, fault, origins, refusal) => {
        const seen: string[] = [];
        const send = async ({ origin, host }: URL) => {
          seen.push(origin);
          if (fault && origin === secure) throw fault;
          const headers = host === "registry.test" ? { location: "http://storage.test/blob" } : {};
          return { statusCode: headers.location ? 307 : 200, headers, body: { dump() {} } } as unknown as Response;
        };
        const endpoint = new Endpoint({ send } as unknown as Transport, {
          host: "registry.test",
          repository: "a",
          actions: "pull",
          access,
        });
        const sending = endpoint.send("blobs/b", {});
        await (refusal ? expect(sending).rejects.toThrow(refusal) : sending);
        expect(seen).toEqual(origins);
      },
    );
  });

  describe("pushing", () => {
    test("skips blobs that exist, mounts its neighbours', and repeats an upload that is cut", async () => {
      const proxy = await FaultyProxy.start(open.host);
      let cuts = 1;
      proxy.handler = ({ request, pass }) =>
        request.method === "PUT" && cuts-- > 0 ? void request.socket.destroy() : pass();
      const store = new CountingStore();
      const base = [file("base", noise(100_000))];
      const push = async (top: string) =>
        convertImage(`oci:${await layoutOf(base, [file(top)])}`, `${proxy.host}/pushed:${top}`, { store });
      const uploads = (): number => proxy.count(/^PUT .*uploads/);
      const { digest } = await push("one");
      // With the table of the one layer that has several chunks, and the empty config of the artifact that keeps it.
      expect(uploads()).toBe(6);
      await push("two");
      expect(await push("one")).toEqual({ digest });
      expect(await convertImage(`${proxy.host}/pushed:one`, `${proxy.host}/mounted`)).toEqual({ digest });
      // The second image's top layer and config, and the copy's config, table and empty config.
      expect(uploads()).toBe(11);
      expect(JSON.parse(await skopeo("inspect", "--tls-verify=false", `docker://${open.host}/mounted`)).Digest).toBe(
        digest,
      );
    });

    test.each([1000, 24_000_000])("repeats an upload of %i bytes that stalls", async (size) => {
      const proxy = await FaultyProxy.start(open.host);
      let stalls = 1;
      proxy.handler = ({ request, pass }) => {
        const isLayer = request.method === "PUT" && Number(request.headers["content-length"]) >= size;
        if (!isLayer || stalls-- <= 0) pass();
      };
      const source = `oci:${await layoutOf([file("data", noise(size))])}`;
      await convertImage(source, `${proxy.host}/stalled`, { retry: { stallMs: 3000 } });
      expect(proxy.count(/^PUT .*uploads/)).toBeGreaterThanOrEqual(3);
    });

    test("sets no tag unless every blob arrived", async () => {
      const proxy = await FaultyProxy.start(open.host);
      const refusal = JSON.stringify({ errors: [{ message: "over quota" }] });
      proxy.handler = ({ request, response, pass }) =>
        request.method === "PUT" ? void response.writeHead(413).end(refusal) : pass();
      await expect(convertImage(`${open.host}/public/app`, `${proxy.host}/refused`)).rejects.toMatchObject(
        failure("IMAGE_REGISTRY", /over quota/),
      );
      expect(proxy.count(/manifests/)).toBe(0);
    });
  });
});
