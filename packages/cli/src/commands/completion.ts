// Each shell's script only asks `varve __complete`, so none goes stale.
import { Argument, type Command, type Option } from "commander";
import { Client, type SandboxConnection, type Snapshot } from "../client.ts";

/** A server that is away must not hang the prompt. */
const PATIENCE_MS = 2000;
/** What no shell would expand or split. */
const PLAIN_WORD = /^[\w./:-]+$/;

const SCRIPTS = {
  bash: `_varve() {
  local -a words
  local head=\${COMP_LINE:0:COMP_POINT}
  read -ra words <<<"$head"
  [[ $head == *[[:space:]] ]] && words+=("")
  mapfile -t COMPREPLY < <("$1" __complete -- "\${words[@]:1}" 2>/dev/null)
  # Bash replaces only what follows a colon.
  COMPREPLY=("\${COMPREPLY[@]#"\${words[-1]%"$2"}"}")
}
complete -o default -F _varve varve`,
  zsh: `#compdef varve
_varve() {
  local -a found
  found=(\${(f)"$("$words[1]" __complete -- "\${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -a found; else _files; fi
}
if [[ $funcstack[1] == _varve ]]; then _varve "$@"; else compdef _varve varve; fi`,
  fish: `function __varve_complete
  set -l words (commandline -opc)
  set -l current (commandline -ct)
  $words[1] __complete -- $words[2..-1] "$current" 2>/dev/null; or __fish_complete_path "$current"
end
complete -c varve -f -a '(__varve_complete)'`,
};

const STATES: Record<string, string> = {
  resume: "paused",
  ...Object.fromEntries(["pause", "fork", "timeout", "create"].map((name) => [name, "running"])),
};

/** What an argument or an option's value may be, by its name. */
async function liveValues(kind: string, command: Command, idPrefix: string): Promise<string[]> {
  const get = <Item>(path: string): Promise<Item[]> => new Client().call("GET", path);
  const snapshots = async (path: string): Promise<string[]> =>
    (await get<Snapshot>(path)).flatMap(({ snapshotID, names }) =>
      names.length === 0 || (idPrefix && snapshotID.startsWith(idPrefix)) ? [snapshotID, ...names] : names,
    );
  const parent = command.parent?.name();
  if (kind === "volume" || (kind === "name" && parent === "volume" && command.name() !== "create")) {
    return (await get<{ name: string }>("/volumes")).map(({ name }) => name);
  }
  if ((kind === "id" && parent !== "key") || kind === "sandbox" || kind === "sandbox-id") {
    const query = new URLSearchParams({ idPrefix, state: STATES[command.name()] ?? "running,paused" });
    return (await get<SandboxConnection>(`/v2/sandboxes?${query}`)).map(({ sandboxID }) => sandboxID);
  }
  if (kind === "snapshot") return snapshots("/snapshots");
  if (kind === "template" && parent === "template") return snapshots("/varve/templates");
  if (!["template", "from", "to"].includes(kind)) return [];
  return (await Promise.all(["/varve/templates", "/snapshots"].map(snapshots))).flat();
}

/** `words` are those after `varve`, and the last is the one to complete. */
export async function candidatesFor(program: Command, words: readonly string[]): Promise<string[]> {
  let command = program;
  let awaited: Option | undefined;
  let position = 0;
  for (const word of words.slice(0, -1)) {
    const inner = command.commands.find((other) => [other.name(), ...other.aliases()].includes(word));
    if (awaited) awaited = undefined;
    else if (word.startsWith("-"))
      awaited = command.options.find((o) => o.required && [o.long, o.short].includes(word));
    else if (inner && position === 0) command = inner;
    else position++;
  }
  const current = words.at(-1) ?? "";
  const help = command.createHelp();
  const last = command.registeredArguments.at(-1);
  const value = awaited ?? command.registeredArguments[position] ?? (last?.variadic ? last : undefined);
  let all: string[];
  if (!awaited && current.startsWith("-")) all = help.visibleOptions(command).flatMap(({ long }) => long ?? []);
  else if (value) all = value.argChoices ?? (await liveValues(value.name(), command, current).catch(() => []));
  else all = position === 0 ? help.visibleCommands(command).map((inner) => inner.name()) : [];
  return [...new Set(all)].filter((word) => word.startsWith(current) && PLAIN_WORD.test(word));
}

export function addCompletionCommands(program: Command): void {
  program
    .command("completion")
    .description("print a script that completes commands, flags and live IDs")
    .addArgument(new Argument("<shell>").choices(Object.keys(SCRIPTS)))
    .addHelpText(
      "after",
      `
Add one of these to the shell's start-up file:
  source <(varve completion bash)
  source <(varve completion zsh)     # after compinit
  varve completion fish | source`,
    )
    .action((shell: keyof typeof SCRIPTS) => console.log(SCRIPTS[shell]));

  program
    .command("__complete", { hidden: true })
    .argument("[words...]")
    .action(async (words: string[]) => {
      using _timer = setTimeout(() => process.exit(1), PATIENCE_MS);
      const candidates = await candidatesFor(program, words);
      for (const candidate of candidates) console.log(candidate);
      if (candidates.length === 0) process.exitCode = 1;
    });
}
