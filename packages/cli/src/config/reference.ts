// Writes docs/configuration.md.
import { DEFAULT_FILE, type Schema, SECRETS, type Setting, variableOf } from "./schema.ts";

const code = (text: string): string => `\`${text}\``;

/** As the formatter lays it out. */
function table(header: readonly string[], rows: readonly (readonly string[])[]): string {
  const cells = [header, ...rows].map((row) => row.map((cell) => cell.replaceAll("|", "\\|")));
  const widths = header.map((_, column) => Math.max(...cells.map((row) => row[column].length)));
  const lines = cells.toSpliced(
    1,
    0,
    widths.map((width) => "-".repeat(width)),
  );
  return lines.map((row) => `| ${row.map((cell, column) => cell.padEnd(widths[column])).join(" | ")} |`).join("\n");
}

/** A help text as Markdown. Words that it would misread, and names, become code. */
function prose(text: string): string {
  const marked = text.replace(/[^\s,;()']*(?:--|[*_[<]|:\/\/)[^\s,;()']*/g, code);
  return marked.replace(/^[a-z]/, (letter) => letter.toUpperCase());
}

function rowOf({ key, variable, kind, option }: Setting): string[] {
  const [, meaning, note = ""] = /^(.*?)(?: \(((?:repeatable|default:).*)\))?$/.exec(option.description) ?? [];
  const one = option.argChoices?.map(code).join(", ") ?? code(/[<[](.*)[>\]]$/.exec(option.flags)?.[1] ?? "");
  const takes = { switch: "A switch", value: one, list: `A list of ${one}`, pairs: "A table" }[kind];
  const stated = /default: (.*)/.exec(note)?.[1] ?? option.defaultValueDescription;
  const plain = kind === "switch" ? option.negate : option.defaultValue;
  const fallback = stated
    ? stated.includes(" ") || /^[a-z]+$/.test(stated)
      ? prose(stated)
      : code(stated)
    : plain === undefined
      ? ""
      : code(String(plain));
  return [code(key), code(variable), takes, fallback, `${option.negate ? "If false: " : ""}${prose(meaning)}`];
}

/** One table for each set of commands that share settings. */
function sections(schema: Schema): string[] {
  const rows = [...schema].flatMap(([service, settings]) =>
    [...settings.values()].map((setting) => ({ service, row: rowOf(setting) })),
  );
  const distinct = Map.groupBy(rows, ({ row }) => row.slice(0, -1).join()).values();
  const groups = Map.groupBy(distinct, (uses) => uses.map(({ service }) => code(service)).join(", "));
  return [...groups].map(([services, settings]) => {
    const header = ["Key and flag", "Variable", "Takes", "Default", "Meaning"];
    return `## ${services}\n\n${table(
      header,
      settings.map(([{ row }]) => row),
    )}`;
  });
}

export function referencePage(schema: Schema): string {
  const secrets = SECRETS.map((name) => [code(variableOf(name)), code(`${name}-file`)]);
  return `# Configuration

<!-- Generated: bin/varve __reference > docs/configuration.md -->

Every setting of ${[...schema.keys()].map(code).join(", ")} is a flag, a variable and a key of a TOML file: \`--cache-size\`,
\`VARVE_CACHE_SIZE\` and \`cache-size\`. The first of those that is given counts, and lists are not merged. Settings are read at
the start. The client commands have [their own few](cli.md#finding-the-server).

The file is the one that \`--config\` or \`VARVE_CONFIG\` names, or else \`${DEFAULT_FILE}\` if it exists. \`stop\`, \`setup\`
and \`doctor\` read the server's settings too.

\`\`\`toml
# Above any section, a key is for every command that has it.
domain = "sandboxes.example.com"
log-level = "warn"

[serve]
cache-size = "50 GiB"
expire-after = "30d"
network-allow = ["10.1.0.0/16", "10.2.0.5:5432"]
node-label = { zone = "a" }

[gateway]
port = 8443
\`\`\`

\`varve serve --show-config\` checks names, forms and the directories that must exist, prints each value with where it comes from, and starts nothing. It gives
sizes in bytes and durations in seconds.

## Values

${table(
  ["Kind", "Written as"],
  [
    ["Size", "`1048576` bytes, `512MiB`, `20 gb`, `1.5T`. Every unit is binary"],
    ["Duration", "`300` seconds, `90s`, `5m`, `5 min`, `1h30m`, `30 days`"],
    [
      "Switch",
      "`true` or `false`, `1` or `0`, `yes` or `no`, `on` or `off`. One that is on by default has the flag `--no-NAME`",
    ],
    [
      "List",
      "A repeated flag, a variable with commas, or an array. Only the flag and the array can hold an item with a comma",
    ],
    ["Table", "A list of `KEY=VALUE`, or a TOML table"],
    ["Path", "In the file, a relative path starts from the file's directory. A workspace's should be absolute"],
  ],
)}

- The file is UTF-8 of at most 1 MiB, with or without a byte order mark, with LF or CRLF. \`cache_size\` is \`cache-size\`.
- An unknown key is an error that names the nearest, as is a misspelt flag. An unknown variable that is near a real one is a warning.
- A size limit under 1 MiB and \`expire-after\` need their unit: \`500\` is refused, not taken for bytes. Neither \`expire-\` setting takes 0.
- An empty variable counts as not set. An empty flag or key is an error.
- In a checkout, \`bin/varve\` sets \`VARVE_CACHE_DIR\` to \`.varve\` and \`VARVE_CONFIG\` to an empty file, unless they are set.

## Secrets

A secret is never a flag or a key. It comes from its variable, or from a file that a setting names.

${table(["Variable", "Setting that names a file"], secrets)}

S3 takes AWS's usual variables and files, and registries take [Docker's logins](images.md).

${sections(schema).join("\n\n")}
`;
}
