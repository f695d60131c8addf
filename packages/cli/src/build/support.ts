// Which instructions and flags a build takes.
import { errorAt, type Instruction } from "./dockerfile.ts";

const FLAGS: Readonly<Record<string, readonly string[]>> = {
  FROM: ["platform"],
  RUN: ["mount", "network"],
  COPY: ["from", "chown", "chmod", "link"],
  ADD: ["chown", "chmod", "link"],
  HEALTHCHECK: ["interval", "timeout", "start-period", "start-interval", "retries"],
  ...Object.fromEntries(["ARG", "ENV", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"].map((name) => [name, []])),
  // These say nothing to a sandbox.
  ...Object.fromEntries(["LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL"].map((name) => [name, []])),
};

export function checkSupported(instruction: Instruction): void {
  const { keyword, flags, rest } = instruction;
  const refuse = (message: string): never => {
    throw errorAt(instruction, message);
  };
  if (keyword === "ONBUILD")
    refuse("ONBUILD is not supported. Put its instruction in the Dockerfile that builds on this.");
  if (!Object.hasOwn(FLAGS, keyword))
    refuse(
      `${JSON.stringify(keyword.slice(0, 40))} is no instruction. If it continues the line before, end that with \\.`,
    );
  for (const [name, value] of flags) {
    if (!FLAGS[keyword].includes(name)) refuse(`${keyword} --${name} is not supported.`);
    if (name === "network" && value !== "default" && value !== "host")
      refuse(`RUN --network=${value} is not supported.`);
    // A cache only saves time, so the command does the same without one.
    if (name === "mount" && !value.split(",").includes("type=cache"))
      refuse("RUN --mount is supported only with type=cache. Use COPY for files.");
    if (value === "" && name !== "link") refuse(`--${name} needs a value, as --${name}=VALUE.`);
  }
  if (rest === "") refuse(`${keyword} needs an argument.`);
}
