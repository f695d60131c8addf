import type { BuildStep } from "@varve/runtime";
import { CliError } from "../errors.ts";
import { type Archive, archiveOf, asTarArchive, type Context, type Item } from "./context.ts";
import { type Instruction, jsonForm } from "./dockerfile.ts";

export interface CopyParts {
  readonly context: Context;
  /** Gains the archives that the steps name. */
  readonly archives: Map<string, Archive>;
  expand(text: string, options?: { keepsQuotes: boolean }): string;
  /** The index of the stage that `--from` names. */
  stageOf(name: string): Promise<number>;
}

/** A COPY or an ADD. It is one step, but for each archive that ADD unpacks. */
export async function copySteps(instruction: Instruction, label: string, parts: CopyParts): Promise<BuildStep[]> {
  const { keyword, rest, heredocs } = instruction;
  const { from, chown, chmod } = Object.fromEntries(instruction.flags.map(([name, it]) => [name, parts.expand(it)]));
  const words = jsonForm(rest) ?? rest.replace(/\s+/g, " ").split(/(?<!<<-?) /);
  const destination = parts.expand(words.pop() ?? "");
  if (words.length === 0 || destination === "") throw new CliError(`${keyword} needs a source and a destination.`);
  if (chmod !== undefined && !/^0?[0-7]{1,4}$/.test(chmod))
    throw new CliError("--chmod takes an octal mode, such as 755.");
  const mode = chmod === undefined ? undefined : Number.parseInt(chmod, 8);
  const common = { type: "copy", label, destination, owner: chown || undefined, mode } as const;
  if (from !== undefined) {
    if (heredocs.length > 0) throw new CliError("COPY cannot take both --from and a here-document.");
    return [
      {
        ...common,
        from: { stage: await parts.stageOf(from) },
        sources: words.map((word) => parts.expand(word) || "."),
      },
    ];
  }

  const sources: Item[][] = [];
  const unread = [...heredocs];
  for (const word of words) {
    const heredoc = unread[0]?.marker === word ? unread.shift() : undefined;
    if (heredoc) {
      const text = heredoc.expands ? parts.expand(heredoc.text, { keepsQuotes: true }) : heredoc.text;
      sources.push([{ name: heredoc.name, text }]);
      continue;
    }
    const source = parts.expand(word);
    if (/^([a-z]+:\/\/|git@)/i.test(source))
      throw new CliError(`${keyword} of a URL is not supported. Use RUN with curl or git.`);
    for (const items of await parts.context.find(source)) sources.push(items);
  }

  const steps: BuildStep[] = [];
  const add = (archive: Archive, rest: { sources: string[]; keepOwners?: boolean }): void => {
    parts.archives.set(archive.key, archive);
    steps.push({ ...common, from: { archive: archive.key }, ...rest });
  };
  let plain: Item[][] = [];
  const flush = async (): Promise<void> => {
    if (plain.length === 0) return;
    // Each source gets a folder of its own, since two may have the same name.
    const items = plain.flatMap((items, index) => items.map((item) => ({ ...item, name: `${index}/${item.name}` })));
    add(await archiveOf(items), { sources: plain.map(([root], index) => `${index}/${root.name}`) });
    plain = [];
  };
  for (const items of sources) {
    const tar = keyword === "ADD" ? await asTarArchive(items[0]) : undefined;
    if (!tar) plain.push(items);
    else {
      await flush();
      add(tar, { sources: ["."], keepOwners: true });
    }
  }
  await flush();
  return steps;
}
