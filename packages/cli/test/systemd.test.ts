import { mkdirSync, mkdtempDisposableSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, relative } from "node:path";
import { expect, test } from "vitest";
import { output, run, VARVE } from "../../../test/support/run.ts";

const UNITS = "etc/systemd/system";
const scratch = () => mkdtempDisposableSync(join(tmpdir(), "varve-units-"));

const filesIn = (root: string): string[] =>
  readdirSync(root, { recursive: true, withFileTypes: true })
    .filter((entry) => !entry.isDirectory())
    .map((entry) => relative(root, join(entry.parentPath, entry.name)))
    .sort();

test("install writes units that systemd accepts, and uninstall keeps the settings and the data", async () => {
  using root = scratch();
  const data = '/srv/100% "odd" $HOME';
  await output(VARVE, ["install", "--root", root.path, "--data-dir", data]);
  const units = ["varve.service", "varve-vms.service", "varve-sandboxes.service"].map((name) =>
    join(root.path, UNITS, name),
  );
  // It exits with 0 after a mere warning.
  expect(await run("systemd-analyze", ["verify", "--man=no", ...units])).toEqual({ status: 0, stdout: "", stderr: "" });
  expect(readFileSync(units[1], "utf8")).toContain('RequiresMountsFor="/srv/100%% \\"odd\\" $HOME"');
  expect(await output("systemctl", ["--root", root.path, "is-enabled", "varve"])).toBe("enabled");
  expect(statSync(join(root.path, "etc/varve/varve.env")).mode & 0o777).toBe(0o600);

  const [settings, variables] = ["toml", "env"].map((extension) => join(root.path, `etc/varve/varve.${extension}`));
  writeFileSync(settings, 'data-dir = "/data"\n');
  await output(VARVE, ["install", "--root", root.path], { env: { VARVE_DATA_DIR: "/of/this/shell" } });
  expect(readFileSync(units[1], "utf8")).toContain("RequiresMountsFor=/data ");

  mkdirSync(join(root.path, "data"));
  writeFileSync(join(root.path, "data/other.toml"), 'data-dir = "/named"\n');
  writeFileSync(variables, "VARVE_CONFIG=/data/other.toml\n");
  const { stderr } = await run(VARVE, ["install", "--root", root.path, "--data-dir", "/other"]);
  expect(stderr).toContain("other.toml exists, and the data directory is /named. Set data-dir there.");

  await output(VARVE, ["uninstall", "--root", root.path]);
  expect(filesIn(root.path)).toEqual(["data/other.toml", "etc/varve/varve.env", "etc/varve/varve.toml"]);
  expect(readFileSync(settings, "utf8")).toBe('data-dir = "/data"\n');
});

test.each(["install", "uninstall"])("%s leaves a unit that the operator wrote alone", async (command) => {
  using root = scratch();
  mkdirSync(join(root.path, UNITS), { recursive: true });
  writeFileSync(join(root.path, UNITS, "varve.service"), "[Service]\n");
  const outcome = await run(VARVE, [command, "--root", root.path]);
  expect(outcome).toMatchObject({ status: 1, stderr: expect.stringContaining("Move it away") });
  expect(filesIn(root.path)).toEqual([`${UNITS}/varve.service`]);
});

test.each(["export VARVE_API_KEY=hunter2", "VARVE_API_KEY=hunter2 # mine", "\uFEFFVARVE_API_KEY=hunter2"])(
  "install refuses the variable %j, and leaves nothing in the next try's way",
  async (line) => {
    using root = scratch();
    mkdirSync(join(root.path, "etc/varve"), { recursive: true });
    writeFileSync(join(root.path, "etc/varve/varve.env"), `${line}\n`);
    const { status, stderr } = await run(VARVE, ["install", "--root", root.path, "--data-dir", "/small"]);
    expect([status, stderr]).toEqual([
      1,
      expect.stringMatching(/^(?!.*hunter2).*varve\.env:1: systemd would misread/s),
    ]);
    expect(filesIn(root.path)).toEqual(["etc/varve/varve.env"]);
  },
);
