// biome-ignore-all lint/suspicious/noTemplateCurlyInString: Dockerfiles spell their variables so.
import { mkdir, mkdtempDisposable, symlink, utimes, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";
import { extract } from "tar-stream";
import { afterAll, beforeAll, expect, test } from "vitest";
import { Context } from "../src/build/context.ts";
import { parseDockerfile } from "../src/build/dockerfile.ts";
import { type TranslateOptions, type Translation, translate } from "../src/build/translate.ts";
import { expand } from "../src/build/words.ts";

const cleanup = new AsyncDisposableStack();
let root: string;
beforeAll(async () => {
  root = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-context-"))).path;
  const ignored = "\uFEFF# comment\r\n**/*.log\r\nvendor\r\n!vendor/keep\r\n/c++\r\n";
  for (const path of ["a.txt", ".env", "src/x.log", "src/y.py", "vendor/keep", "vendor/drop", "c++", "A.LOG"]) {
    await mkdir(dirname(join(root, path)), { recursive: true });
    await writeFile(join(root, path), path);
  }
  await writeFile(join(root, ".dockerignore"), ignored);
  await symlink(tmpdir(), join(root, "out"));
});
afterAll(() => cleanup.disposeAsync());

async function read(text: string, options: Partial<TranslateOptions> = {}): Promise<Translation> {
  return translate(parseDockerfile("Dockerfile", Buffer.from(text)), {
    context: await Context.open(root, join(root, "Dockerfile")),
    buildArguments: {},
    inspect: async (image) => ({ from: { image }, env: ["PATH=/bin", "OWN=image"], entrypoint: ["/init"] }),
    ...options,
  });
}

async function stepsOf(text: string, options?: Partial<TranslateOptions>): Promise<object[]> {
  const { stages } = (await read(`FROM x\n${text}`, options)).plan;
  return stages[stages.length - 1].steps.map(({ label: _, ...step }) => step);
}

async function copied(instruction: string): Promise<string[]> {
  const [archive] = (await read(`FROM x\n${instruction}`)).archives.values();
  const names: string[] = [];
  const tar = extract().on("entry", ({ name }, content, next) => {
    names.push(name);
    content.on("end", next).resume();
  });
  await pipeline(archive.bytes(), tar);
  return names;
}

test.for([
  ["$A-${A}x$MISSING", "a.b.c-a.b.cx"],
  [`'$A' "$A \\" \\n" \\$A`, '$A a.b.c " \\n $A'],
  ["${EMPTY:-d}|${EMPTY-d}|${EMPTY:+d}|${EMPTY+d}|${MISSING:-${A}}", "d|||d|a.b.c"],
  ["${A#*.}|${A##*.}|${A%.*}|${A%%.*}|${A/./_}|${A//./_}", "b.c|c|a.b|a|a_b.c|a_b_c"],
  ["100$ $(date)", "100$ $(date)"],
])("%s expands as in Docker", ([text, value]) => {
  expect(expand(text, new Map(Object.entries({ A: "a.b.c", EMPTY: "" })), "\\")).toBe(value);
});

test("a BOM, CRLF, lower case and comments inside a continued line change nothing", async () => {
  const plain = await read("FROM x\nRUN a   && b\nRUN <<EOF\nc\nEOF\n");
  const typed = await read("\uFEFFfrom x\r\n run a \\ \r\n  # why\r\n\r\n  && b\r\nrun <<EOF\r\nc\r\nEOF");
  const commands = ({ plan }: Translation) => plan.stages[0].steps.map((step) => step.type === "run" && step.command);
  expect(commands(typed)).toEqual(commands(plain));
  expect(commands(plain)).toEqual([
    ["/bin/sh", "-c", "a   && b"],
    ["/bin/sh", "-c", "c\n"],
  ]);
  expect(commands(await read("# escape=`\nFROM x\nRUN a\\ `\nb"))).toEqual([["/bin/sh", "-c", "a\\ b"]]);
});

test("ENV sees the values from before its line, and wins over ARG", async () => {
  const text =
    'ARG OWN=arg\nARG V=1\nENV PATH=/opt:$PATH OLD=$PATH Q="a b" V=$OWN$V\nENV LEGACY one  "two"\nWORKDIR /$V';
  expect(await stepsOf(text, { buildArguments: { V: "2" } })).toEqual([
    { type: "env", values: Object.entries({ PATH: "/opt:/bin", OLD: "/bin", Q: "a b", V: "image2" }) },
    { type: "env", values: [["LEGACY", "one  two"]] },
    { type: "workdir", path: "/image2" },
  ]);
});

test("an ARG before FROM reaches a stage only when that declares it", async () => {
  const { plan, warnings } = await read('ARG TAG=1 B=2\nFROM x:$TAG\nARG B\nARG TARGETARCH\nRUN ["env"]', {
    buildArguments: { http_proxy: "p", TYPO: "t" },
  });
  expect(plan.stages).toMatchObject([{ from: { image: "x:1" }, steps: [{ command: ["env"] }] }]);
  expect(plan.stages[0].steps[0]).toHaveProperty("arguments", { http_proxy: "p", B: "2", TARGETARCH: "amd64" });
  expect(warnings).toEqual(["No ARG takes the --build-arg TYPO."]);
});

test("here-documents go to the shell, run as scripts, or are only text", async () => {
  const text = `SHELL ["bash", "-ec"]
RUN cat <<-"A" >a && cat <<B
\t$x
\tA
# kept \\
B
RUN <<EOF
#!/usr/bin/python3
EOF
RUN echo "a <<b c" $((1<<2))
USER last`;
  expect(await stepsOf(text)).toMatchObject([
    { command: ["bash", "-ec", 'cat <<-"A" >a && cat <<B\n\t$x\nA\n# kept \\\nB'] },
    { script: "#!/usr/bin/python3\n" },
    { command: ["bash", "-ec", 'echo "a <<b c" $((1<<2))'] },
    { name: "last" },
  ]);
});

test("a here-document may have a space before its name, and a shift is none", async () => {
  const text = "RUN cat << 'EOF' > a\nuser = $x\nEOF\nRUN --network=host echo $(( 1 << n ))\nRUN <<- EOF\n\tb\n\tEOF";
  expect(await stepsOf(text)).toMatchObject(
    ["cat << 'EOF' > a\nuser = $x\nEOF", "echo $(( 1 << n ))", "b\n"].map((it) => ({ command: ["/bin/sh", "-c", it] })),
  );
  expect(await copied("COPY << EOF /note\ntext\nEOF")).toEqual(["0/EOF"]);
});

test("only the stages that the target needs are built", async () => {
  const text = "FROM a AS One\nFROM unused\nFROM one AS two\nCOPY --from=tools /t /\nCOPY --from=0 /x /y\nFROM last";
  const { stages } = (await read(text, { target: "two" })).plan;
  expect(stages.map(({ from }) => from)).toEqual([{ image: "a" }, { image: "tools" }, { stage: 0 }]);
  expect(stages[2].steps).toMatchObject([{ from: { stage: 1 } }, { from: { stage: 0 } }]);
});

test.for([
  ["", undefined],
  ['CMD ["a"]', ["/init", "a"]],
  ["ENTRYPOINT []\nCMD a b", ["/bin/sh", "-c", "a b"]],
  ['CMD ["b"]\nENTRYPOINT ["a"]', ["a", "b"]],
  ['CMD ["b"]\nFROM first\nENTRYPOINT ["a"]', ["a"]],
] as const)("the start command of %j is %j", async ([text, command]) => {
  expect((await read(`FROM x AS first\n${text}`)).plan.startCommand).toEqual(command);
});

test(".dockerignore and wildcards choose the files", async () => {
  const kept = [
    "",
    "/.dockerignore",
    "/.env",
    "/A.LOG",
    "/a.txt",
    "/out",
    "/src",
    "/src/y.py",
    "/vendor",
    "/vendor/keep",
  ];
  expect(await copied("COPY . /")).toEqual(kept.map((path) => `0/context${path}`));
  expect(await copied('COPY ["*.txt", "*nv", "../s?c/*", "none*", "/x/"]')).toEqual(["0/a.txt", "1/.env", "2/y.py"]);
});

test("an archive's key follows contents, and not times", async () => {
  const key = async () => [...(await read("FROM x\nCOPY src /")).archives.keys()];
  const first = await key();
  await utimes(join(root, "src/y.py"), 1, 1);
  await writeFile(join(root, "src/x.log"), "ignored");
  expect(await key()).toEqual(first);
  await writeFile(join(root, "src/y.py"), "src/y.pz");
  expect(await key()).not.toEqual(first);
});

test.for([
  ["ONBUILD RUN a", /ONBUILD is not supported/],
  ["RUN --mount=type=secret,id=a b", /--mount is supported only with type=cache/],
  ["COPY --parents a.txt /", /--parents is not supported/],
  ["ADD https://example.invalid/a /", /URL is not supported/],
  ["COPY src/x.log /", /\.dockerignore leaves it out/],
  ["COPY out /", /leads out of the context/],
  ["COPY --chmod=u+x a.txt /", /octal/],
  ["COPY --from=later a /\nFROM y AS later\nCOPY --from=0 a /", /earlier stage/],
  ["FROM --platform=linux/arm64 y", /cannot be linux\/arm64/],
  ["RUN <<EOF\na", /never ends/],
  ["  && make", /is no instruction/],
  ["ENV A=1 B", /NAME=VALUE/],
  ['ENV A="1', /closing " is missing/],
  ["ENV A=${B:?needed}", /B: needed/],
  ["WORKDIR", /needs an argument/],
] as const)("%j is refused with its line", async ([text, reason]) => {
  const failure = await read(`FROM x\n\n# comment\n${text}`).catch((error) => error);
  expect(failure).toMatchObject({ code: "CLI", message: expect.stringMatching(/^Dockerfile:4: /) });
  expect(failure.message).toMatch(reason);
});
