import { createRequire } from "node:module";

/** The package's version when this process loaded it. */
export const RELEASE: string = createRequire(import.meta.url)("../../package.json").version;

export function isOlderRelease(release: string): boolean {
  const [theirs, ours] = [release, RELEASE].map((version) => version.split(/[.+-]/, 3).map(Number));
  return (theirs.map((part, index) => part - ours[index]).find((difference) => difference !== 0) ?? 0) < 0;
}
