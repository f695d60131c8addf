import { dirname, relative, resolve } from "node:path";

/** A package imports only from those before it. */
const ORDER = [
  ["native"],
  ["overlaybd"],
  ["oci-lazy"],
  ["ublk"],
  ["runtime"],
  ["e2b-api"],
  ["cluster", "kube"],
  ["cli"],
];

/** These know nothing of what lies below the runtime. */
const ABOVE_THE_RUNTIME = ["e2b-api", "kube"];

export interface Manifest {
  readonly exports?: Record<string, unknown>;
  readonly dependencies?: Record<string, string>;
}

export interface SourceFile {
  /** From the workspace's root, such as `packages/cli/src/main.ts`. */
  readonly path: string;
  readonly text: string;
}

const rankOf = (name: string): number => ORDER.findIndex((names) => names.includes(name));

function specifiersOf(text: string): string[] {
  const pattern = /^(?:import|export|\})[^"`;]*?\bfrom "([^"]+)"|^import "([^"]+)"|\bimport\(\s*"([^"]+)"\s*\)/gm;
  return [...text.matchAll(pattern)].map((match) => match[1] ?? match[2] ?? match[3]);
}

function faultOf(path: string, specifier: string, manifests: ReadonlyMap<string, Manifest>): string | undefined {
  const own = path.split("/")[1];
  if (specifier.startsWith("node:")) return undefined;
  if (specifier.startsWith(".")) {
    const leaves = relative(`packages/${own}`, resolve(dirname(path), specifier)).startsWith("..");
    return leaves ? "reaches into another package; import its public exports" : undefined;
  }
  const parts = specifier.split("/");
  const name = parts.splice(0, specifier.startsWith("@") ? 2 : 1).join("/");
  if (name.startsWith("@varve/")) {
    const target = name.slice("@varve/".length);
    if (rankOf(target) < 0 || rankOf(target) >= rankOf(own)) return "points the wrong way";
    if (ABOVE_THE_RUNTIME.includes(own) && rankOf(target) < rankOf("runtime")) return "goes around the runtime";
    if (!manifests.get(target)?.exports?.[[".", ...parts].join("/")]) return "is not a public export";
  }
  return manifests.get(own)?.dependencies?.[name] ? undefined : "is not among the package's dependencies";
}

/** Gives one line for each import that breaks the packages' order or bounds. */
export function importFaults(files: readonly SourceFile[], manifests: ReadonlyMap<string, Manifest>): string[] {
  const unplaced = [...manifests.keys()].filter((name) => rankOf(name) < 0);
  return [
    ...unplaced.map((name) => `packages/${name}: has no place in the order`),
    ...files.flatMap(({ path, text }) =>
      specifiersOf(text).flatMap((specifier) => {
        const fault = faultOf(path, specifier, manifests);
        return fault ? [`${path}: "${specifier}" ${fault}`] : [];
      }),
    ),
  ];
}
