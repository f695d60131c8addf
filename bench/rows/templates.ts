import { randomUUID } from "node:crypto";
import { Template } from "e2b";
import { elapsedMs, type Row } from "../row.ts";
import { Rig } from "../sandbox/rig.ts";

const LIBRARY = "/usr/lib/python3.11";

/** What setting up a project does, with nothing but `base` and no network. */
const STEPS = [
  `mkdir project && cp -r ${LIBRARY} project/vendor && find project -name '*.pyc' -delete`,
  "python -m venv --without-pip project/venv",
  "python -m compileall -q project/vendor/asyncio project/vendor/email project/vendor/json",
  "python -m compileall -q project/vendor/xml project/vendor/http project/vendor/logging",
  "git config --global user.name Builder && git config --global user.email builder@example.com && git init -q project",
  "cd project && git add . && git commit -qm Start",
  "cd project && git gc -q",
  "tar -czf project.tar.gz project/vendor",
  "find project -type f -print0 | xargs -0 sha256sum > project.sha256",
];
const lastStep = (version: string): string =>
  `cd project && echo 'VERSION = "${version}"' > version.py && python -m py_compile version.py && git add version.py`;

export const rows: Row[] = [
  {
    id: "rebuild",
    unit: "ms",
    rounds: 3,
    async prepare(context) {
      const { server } = await Rig.start(context, { args: [] });
      const steps = context.small ? ["mkdir project && git init -q project"] : STEPS;
      const shape = { cpuCount: 1, memoryMB: context.small ? 256 : 1024 };
      const build = (skipCache: boolean): Promise<number> => {
        const template = Template().fromTemplate("base");
        const built = [...steps, lastStep(randomUUID())].reduce((so, step) => so.runCmd(step), template);
        return elapsedMs(() => Template.build(built, "project", { ...server.sdk, ...shape, skipCache }));
      };
      // A rebuild needs a build before it, which also counts as the first round's baseline.
      const firsts = [await build(true)];
      return { value: () => build(false), baseline: () => firsts.pop() ?? build(true) };
    },
  },
];
