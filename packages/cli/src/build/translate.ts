// From a Dockerfile to a plan whose texts are literal. All of Docker's rules for variables and forms are applied here.
import type { BuildPlan, BuildStage, BuildStep } from "@varve/runtime";
import { CliError } from "../errors.ts";
import type { Archive, Context } from "./context.ts";
import { copySteps } from "./copy-steps.ts";
import { at, type Dockerfile, errorAt, type Instruction, jsonForm } from "./dockerfile.ts";
import { checkSupported } from "./support.ts";
import { expand, splitWords, type Variables } from "./words.ts";

const DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const PLATFORM_ARGUMENTS = ["BUILD", "TARGET"].flatMap((side) =>
  Object.entries({ PLATFORM: "linux/amd64", OS: "linux", ARCH: "amd64", VARIANT: "" }).map(
    ([name, value]) => [side + name, value] as const,
  ),
);
/** RUN gets these with no ARG. */
const PROXY_ARGUMENT = /^(https?|ftp|no|all)_proxy$/i;

export interface Inspected {
  readonly from: BuildStage["from"];
  /** `NAME=value` */
  readonly env: readonly string[];
  readonly entrypoint: readonly string[];
}

export interface TranslateOptions {
  readonly context: Context;
  readonly buildArguments: Readonly<Record<string, string>>;
  /** By default the last stage. */
  readonly target?: string;
  /** Says what a name in FROM or `--from` is, when it is no stage. */
  inspect(name: string): Promise<Inspected>;
}

export interface Translation {
  readonly plan: Omit<BuildPlan, "dialect">;
  readonly archives: ReadonlyMap<string, Archive>;
  readonly warnings: readonly string[];
}

/** A stage as it is written. */
interface Section {
  readonly from: Instruction;
  readonly base: string;
  readonly name?: string;
  readonly body: Instruction[];
}

/** What a stage hands on to one that starts from it. */
interface State {
  env: Map<string, string>;
  arguments: Map<string, string>;
  shell: readonly string[];
  entrypoint: readonly string[];
  /** Only the Dockerfile's own. An image's is usually a shell, which is no use as a start command. */
  cmd?: readonly string[];
  healthcheck?: readonly string[];
}

const pairOf = (text: string): [string, string] => [text.split("=", 1)[0], text.slice(text.indexOf("=") + 1)];

class Translator {
  readonly stages: BuildStage[] = [];
  readonly archives = new Map<string, Archive>();
  readonly declared = new Set<string>();
  readonly sections: Section[] = [];
  readonly #options: TranslateOptions;
  readonly #escape: string;
  readonly #globals = new Map<string, string>(PLATFORM_ARGUMENTS);
  readonly #done = new Map<Section, { index: number; state: State }>();
  readonly #outside = new Map<string, number>();

  constructor(escapeCharacter: string, options: TranslateOptions) {
    this.#options = options;
    this.#escape = escapeCharacter;
  }

  read(instruction: Instruction): void {
    const { keyword, flags, rest } = instruction;
    const last = this.sections.at(-1);
    if (keyword !== "FROM") {
      if (last) last.body.push(instruction);
      else if (keyword === "ARG") this.#declare(rest, this.#globals, new Map());
      else throw new CliError("Only ARG may come before the first FROM.");
      return;
    }
    const [image, as, name, ...more] = rest.split(/\s+/);
    if (more.length > 0 || (as !== undefined && (as.toUpperCase() !== "AS" || name === undefined)))
      throw new CliError("FROM takes an image, and then AS and a name if the stage has one.");
    const platform = flags[0] && expand(flags[0][1], this.#globals, this.#escape);
    if (platform && !/^(linux\/)?(amd64|x86_64)(\/v1)?$/.test(platform))
      throw new CliError(`A sandbox is linux/amd64, and cannot be ${platform}.`);
    const base = expand(image, this.#globals, this.#escape);
    if (base === "")
      throw new CliError(`${image} is empty. Give it a value with --build-arg, or in an ARG before FROM.`);
    this.sections.push({ from: instruction, base, name: name?.toLowerCase(), body: [] });
  }

  /** Adds the stage, after those that it needs. Others are never built. */
  async translate(section: Section): Promise<{ index: number; state: State }> {
    const known = this.#done.get(section);
    if (known) return known;
    const [from, state] = await at(section.from, () => this.#start(section));
    const steps: BuildStep[] = [];
    let hasOwnCmd = false;
    for (const instruction of section.body) {
      steps.push(...(await at(instruction, () => this.#stepsOf(instruction, section, state))));
      hasOwnCmd ||= instruction.keyword === "CMD";
      if (instruction.keyword === "ENTRYPOINT" && !hasOwnCmd) state.cmd = [];
    }
    const result = { index: this.stages.push({ from, steps }) - 1, state };
    this.#done.set(section, result);
    return result;
  }

  #before(section: Section): Section[] {
    return this.sections.slice(0, this.sections.indexOf(section));
  }

  async #start(section: Section): Promise<[BuildStage["from"], State]> {
    const parent = this.#before(section).findLast(({ name }) => name === section.base.toLowerCase());
    if (parent) {
      const { index, state } = await this.translate(parent);
      return [{ stage: index }, structuredClone(state)];
    }
    const empty = { from: { scratch: true }, env: [], entrypoint: [] } as const;
    const { from, env, entrypoint } = section.base === "scratch" ? empty : await this.#options.inspect(section.base);
    const proxies = Object.entries(this.#options.buildArguments).filter(([name]) => PROXY_ARGUMENT.test(name));
    const variables = new Map([["PATH", DEFAULT_PATH], ...env.map(pairOf)]);
    return [from, { env: variables, arguments: new Map(proxies), shell: ["/bin/sh", "-c"], entrypoint }];
  }

  async #stageOf(name: string, section: Section): Promise<number> {
    const isIt = (other: Section, index: number): boolean => other.name === name.toLowerCase() || name === `${index}`;
    const stage = this.#before(section).findLast(isIt);
    if (stage) return (await this.translate(stage)).index;
    if (this.sections.some(isIt) || /^\d+$/.test(name)) throw new CliError(`--from=${name} must be an earlier stage.`);
    if (!this.#outside.has(name)) {
      const { from } = await this.#options.inspect(name);
      this.#outside.set(name, this.stages.push({ from, steps: [] }) - 1);
    }
    return this.#outside.get(name) ?? 0;
  }

  #declare(rest: string, scope: Map<string, string>, env: Variables): void {
    const given = new Map(Object.entries(this.#options.buildArguments));
    for (const word of splitWords(rest, this.#escape)) {
      const [name, text] = pairOf(word);
      if (name === "") throw new CliError("ARG takes NAME or NAME=VALUE, with no space around the sign.");
      const fallback = word.includes("=")
        ? expand(text, new Map([...scope, ...env]), this.#escape)
        : this.#globals.get(name);
      const value = given.get(name) ?? fallback;
      this.declared.add(name);
      if (value !== undefined) scope.set(name, value);
    }
  }

  async #stepsOf(instruction: Instruction, section: Section, state: State): Promise<BuildStep[]> {
    const { keyword, flags, rest, place } = instruction;
    const variables = new Map([...state.arguments, ...state.env]);
    const expanded = (text: string, options?: { keepsQuotes: boolean }): string =>
      expand(text, variables, this.#escape, options);
    const command = (text: string): readonly string[] => jsonForm(text) ?? [...state.shell, text];
    const label = [`${place}:`, keyword, ...flags.map((flag) => `--${flag.join("=")}`), rest].join(" ").slice(0, 1000);
    switch (keyword) {
      case "RUN":
        return [
          { type: "run", label, ...runOf(instruction, state.shell), arguments: Object.fromEntries(state.arguments) },
        ];
      case "COPY":
      case "ADD": {
        const stageOf = (name: string): Promise<number> => this.#stageOf(name, section);
        return copySteps(instruction, label, {
          context: this.#options.context,
          archives: this.archives,
          expand: expanded,
          stageOf,
        });
      }
      case "ENV": {
        const values = pairsOf(rest, this.#escape).map(([name, value]) => [expanded(name), expanded(value)] as const);
        for (const [name, value] of values) state.env.set(name, value);
        return [{ type: "env", label, values }];
      }
      case "WORKDIR":
        return [{ type: "workdir", label, path: expanded(rest) || "." }];
      case "USER":
        if (splitWords(rest, this.#escape).length > 1) throw new CliError("USER takes one name, or NAME:GROUP.");
        return [{ type: "user", label, name: expanded(rest) || "root" }];
      case "ARG":
        this.#declare(rest, state.arguments, state.env);
        break;
      case "SHELL":
        state.shell = jsonForm(rest) ?? [];
        if (state.shell.length === 0) throw new CliError('SHELL takes a JSON list, such as ["/bin/bash", "-c"].');
        break;
      case "CMD":
        state.cmd = command(rest);
        break;
      case "ENTRYPOINT":
        state.entrypoint = command(rest);
        break;
      case "HEALTHCHECK": {
        const check = /^CMD\s+(.+)$/is.exec(rest)?.[1];
        if (!check && rest.toUpperCase() !== "NONE")
          throw new CliError("HEALTHCHECK takes CMD and a command, or NONE.");
        state.healthcheck = check ? command(check) : undefined;
      }
    }
    return [];
  }
}

/** `NAME=VALUE…`, or the older `NAME VALUE`. */
function pairsOf(rest: string, escapeCharacter: string): [string, string][] {
  const words = splitWords(rest, escapeCharacter);
  if (!words[0].includes("=") && words.length > 1) return [[words[0], rest.slice(words[0].length).trim()]];
  const bad = words.find((word) => word.indexOf("=") < 1);
  if (bad !== undefined)
    throw new CliError(`ENV takes NAME=VALUE, and ${JSON.stringify(bad)} is not. Quote a value that has spaces.`);
  return words.map(pairOf);
}

function runOf({ rest, heredocs }: Instruction, shell: readonly string[]): { command: string[]; script?: string } {
  const argv = jsonForm(rest);
  if (argv?.length === 0) throw new CliError("RUN needs a command.");
  if (argv) return { command: argv };
  if (heredocs[0]?.marker !== rest) {
    const bodies = heredocs.map(({ raw, name }) => `\n${raw}${name}`);
    return { command: [...shell, rest + bodies.join("")] };
  }
  const { text } = heredocs[0];
  return text.startsWith("#!") ? { command: [...shell], script: text } : { command: [...shell, text] };
}

export async function translate(dockerfile: Dockerfile, options: TranslateOptions): Promise<Translation> {
  const { instructions, name, escapeCharacter } = dockerfile;
  const translator = new Translator(escapeCharacter, options);
  for (const instruction of instructions) checkSupported(instruction);
  for (const instruction of instructions) await at(instruction, () => translator.read(instruction));
  const { target } = options;
  const { sections, stages, archives, declared } = translator;
  if (sections.length === 0) throw errorAt({ place: name }, "It has no FROM.");
  const section = sections.findLast((it) => target === undefined || it.name === target.toLowerCase());
  if (!section) throw errorAt({ place: name }, `It has no stage named ${JSON.stringify(target)}.`);

  const { entrypoint, cmd, healthcheck } = (await translator.translate(section)).state;
  const start = cmd && [...entrypoint, ...cmd];
  const commands = start && {
    startCommand: start.length > 0 ? start : "",
    readyCommand: start.length > 0 && healthcheck?.length ? [...healthcheck] : undefined,
  };
  const unused = Object.keys(options.buildArguments).filter((it) => !declared.has(it) && !PROXY_ARGUMENT.test(it));
  const warnings = [
    ...unused.map((it) => `No ARG takes the --build-arg ${it}.`),
    ...instructions
      .filter(({ flags }) => flags.some(([flag]) => flag === "mount"))
      .map(({ place }) => `${place}: there are no cache mounts, so what it writes there stays in the template.`),
  ];
  return { plan: { stages, ...commands }, archives, warnings };
}
