import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { describe, expect, test } from "vitest";
import { convertImage, inspectImage, prepareImage, writeOciLayout } from "../src/index.ts";
import { failure, Layout, type Manifest, scratch } from "./support/files.ts";
import { lacks, run } from "./support/programs.ts";
import { CountingStore } from "./support/stores.ts";
import { file, tar } from "./support/tar.ts";
import { cannotMount, describeImage, describeUnpacked, layoutOf } from "./support/trees.ts";

const INDEX = "application/vnd.oci.image.index.v1+json";
const OVERLAYBD = "containerd.io/snapshot/overlaybd/";
const skopeoCopy = (...args: string[]): Promise<string> => run("skopeo", ["--insecure-policy", "copy", ...args]);

describe.skipIf(cannotMount() || lacks("skopeo", "buildah"))("images from other tools", () => {
  test("umoci's layers convert alike from a layout and from each of skopeo's copies", async () => {
    const path = scratch();
    const script = `umoci init --layout image; umoci new --image image:t; umoci unpack --image image:t bundle
      cd bundle/rootfs; mkdir -p a/b c; echo 1 >a/b/f; echo 2 >c/g; ln c/g h; ln -s a l; cp /bin/sh sh
      setcap cap_net_raw+ep sh; find . -exec touch -h -d @1500000000 {} +; cd ../..
      umoci repack --refresh-bundle --image image:t bundle
      rm -r bundle/rootfs/a; echo 3 >bundle/rootfs/a; touch -d @1600000000 bundle/rootfs/a; umoci repack --image image:t bundle
      mkdir extra; echo 4 >extra/i; touch -d @1600000000 extra/i; umoci insert --image image:t --opaque extra /c
      umoci config --image image:t --config.env A=1 --config.user 7:8 --config.workingdir /c`;
    await run("sh", ["-ec", script], { cwd: path() });
    const source = `oci:${path("image")}:t`;
    expect(await describeImage(source)).toEqual(await describeUnpacked(`${path("image")}:t`));

    const expected = await prepareImage(source, { store: new CountingStore() });
    expect(expected.config).toMatchObject({ env: ["A=1"], user: "7:8", workingDir: "/c" });
    await skopeoCopy(source, `oci-archive:${path("oci.tar")}:t`);
    await skopeoCopy(source, `docker-archive:${path("docker.tar")}:app:v1`);
    await skopeoCopy("--dest-compress-format=zstd", `docker-archive:${path("docker.tar")}`, `oci:${path("zstd")}`);
    writeFileSync(path("docker.tar.gz"), gzipSync(readFileSync(path("docker.tar"))));
    const copies = [
      `oci-archive:${path("oci.tar")}`,
      `docker-archive:${path("docker.tar")}:docker.io/library/app:v1`,
      `docker-archive:${path("docker.tar.gz")}`,
      `oci:${path("zstd")}`,
    ];
    for (const copy of copies) {
      const { layers, config } = await prepareImage(copy, { store: new CountingStore() });
      expect([layers.map(({ digest }) => digest), config]).toEqual([
        expected.layers.map(({ digest }) => digest),
        expected.config,
      ]);
    }
    await expect(inspectImage(`oci-archive:${path("docker.tar")}`)).rejects.toThrow(/name it with docker-archive:/);
    await expect(inspectImage(`docker-archive:${path("docker.tar")}:app:v2`)).rejects.toThrow(/not found.*app:v1/);
  });

  test("buildah's image converts, and skopeo copies the result", async () => {
    const path = scratch();
    const script = `b() { buildah --root "$PWD/root" --runroot "$PWD/run" --storage-driver vfs "$@"; }
      c=$(b from scratch); m=$(b mount $c); mkdir -p $m/a/b; echo 1 >$m/a/b/f; echo 2 >$m/g; chown 70000:70000 $m/g
      b commit --timestamp 1500000000 $c base; c=$(b from --pull-never base); m=$(b mount $c); rm -r $m/a/b; mkfifo $m/p
      b commit --timestamp 1600000000 $c oci:image:t`;
    await run("sh", ["-ec", script], { cwd: path() });
    await convertImage(`oci:${path("image")}`, `oci:${path("converted")}:t`);
    await skopeoCopy("--preserve-digests", `oci:${path("converted")}:t`, `oci:${path("copy")}:t`);
    expect(await describeImage(`oci:${path("copy")}`)).toEqual(await describeUnpacked(`${path("image")}:t`));
  });
});

describe("choosing an image", () => {
  test("takes the platform's own from a nested index, past attestations", async () => {
    const layout = new Layout(scratch()());
    const platforms = ["linux/arm64/v8", "linux/amd64/v3", "linux/amd64", "windows/amd64"];
    for (const platform of platforms) {
      await writeOciLayout(layout.directory, { layers: [], tag: platform, platform, config: { user: platform } });
    }
    const entries = layout.entries.map((entry, index) => {
      const [os, architecture, variant] = platforms[index].split("/");
      return { ...entry, platform: { os, architecture, variant } };
    });
    const attestation = { ...entries[0], platform: { os: "unknown", architecture: "unknown" } };
    const inner = layout.add({ schemaVersion: 2, mediaType: INDEX, manifests: [attestation, ...entries] });
    layout.entries = [layout.add({ schemaVersion: 2, mediaType: INDEX, manifests: [inner] })];
    const chosen = async (platform: string): Promise<string> =>
      (await inspectImage(`oci:${layout.directory}`, { platform })).config.user;
    expect(await Promise.all(["linux/x86_64", "linux/amd64/v3", "linux/arm64"].map(chosen))).toEqual([
      platforms[2],
      platforms[1],
      platforms[0],
    ]);
    await expect(chosen("linux/s390x")).rejects.toMatchObject(
      failure("IMAGE_WRONG_PLATFORM", /s390x.*: linux\/arm64\/v8, linux\/amd64\/v3/),
    );
  });

  test("asks for a tag when there are several, and lists them", async () => {
    const directory = scratch()();
    for (const tag of ["one", "two"]) await writeOciLayout(directory, { layers: [], tag, config: { user: tag } });
    expect((await inspectImage(`oci:${directory}:two`)).config.user).toBe("two");
    await expect(inspectImage(`oci:${directory}`)).rejects.toMatchObject(
      failure("IMAGE_BAD_REFERENCE", /"one", "two"/),
    );
    await expect(inspectImage(`oci:${directory}:three`)).rejects.toMatchObject(
      failure("IMAGE_NOT_FOUND", /"one", "two"/),
    );
    await expect(inspectImage(`oci:${directory}/none`)).rejects.toMatchObject(failure("IMAGE_NOT_FOUND"));
  });
});

describe("a bad image", () => {
  const manifest = (edit: (manifest: Manifest) => unknown) => (layout: Layout) => layout.editManifest(edit);
  const annotated = (annotations: Record<string, string>) =>
    manifest(({ layers }) => Object.assign(layers[0], { annotations }));

  test.each<[string, (layout: Layout) => void, string, RegExp]>([
    [
      "is for another machine",
      (layout) => layout.editConfig({ architecture: "s390x" }),
      "WRONG_PLATFORM",
      /linux\/s390x/,
    ],
    ["miscounts its layers", manifest(({ layers }) => layers.pop()), "INVALID", /lists 2 layers, not 1/],
    ["has too many layers", manifest(({ layers }) => layers.push(...Array(300).fill(layers[0]))), "LIMIT", /255/],
    [
      "names a path for a digest",
      manifest(({ config }) => Object.assign(config, { digest: "sha256:../../x" })),
      "INVALID",
      /config.digest/,
    ],
    [
      "has a damaged config",
      (layout) => writeFileSync(layout.path(layout.manifest.config), "{}"),
      "DIGEST_MISMATCH",
      /blob/,
    ],
    [
      "is a chart",
      manifest(({ config }) => Object.assign(config, { mediaType: "application/vnd.cncf.helm.config.v1+json" })),
      "UNSUPPORTED",
      /artifact/,
    ],
    ["has the first schema", manifest((it) => Object.assign(it, { schemaVersion: 1 })), "UNSUPPORTED", /first schema/],
    ["is turboOCI", annotated({ [`${OVERLAYBD}version`]: "0.1.0-turbo.ociv1" }), "UNSUPPORTED", /turboOCI/],
    [
      "mixes kinds of layer",
      manifest(({ layers }) =>
        Object.assign(layers[0], { annotations: { [`${OVERLAYBD}blob-digest`]: layers[0].digest } }),
      ),
      "UNSUPPORTED",
      /mixes/,
    ],
  ])("that %s is named", async (_, damage, code, message) => {
    const layout = new Layout(await layoutOf([file("a")], [file("b")]));
    damage(layout);
    await expect(inspectImage(`oci:${layout.directory}`)).rejects.toMatchObject(failure(`IMAGE_${code}`, message));
  });

  test("in a cut archive is named", async () => {
    const path = scratch()("cut.tar");
    writeFileSync(path, tar([file("index.json", Buffer.alloc(5000))]).subarray(0, 2000));
    await expect(inspectImage(`oci-archive:${path}`)).rejects.toMatchObject(
      failure("IMAGE_INVALID", /cut.tar.*cut short/),
    );
  });

  test("destination is refused before any work", async () => {
    const path = scratch();
    mkdirSync(path("home/documents"), { recursive: true });
    const source = `oci:${await layoutOf([file("a")])}`;
    await expect(convertImage(source, `oci:${path("home")}`)).rejects.toMatchObject(
      failure("IMAGE_LOCAL", /not an OCI layout/),
    );
    await expect(convertImage(source, `oci-archive:${path("a.tar")}`)).rejects.toMatchObject(
      failure("IMAGE_BAD_REFERENCE"),
    );
  });
});
