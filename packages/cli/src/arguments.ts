import { InvalidArgumentError, Option } from "commander";

/** Reads `512`, `20GiB`, `20 gb` or `1.5G` as bytes. Every unit is binary, as it is for Docker and QEMU. */
export function parseSize(text: string): number {
  const match = /^\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*$/i.exec(text);
  const bytes = match ? Math.round(Number(match[1]) * 1024 ** " kmgt".indexOf(match[2]?.toLowerCase() ?? " ")) : NaN;
  if (!Number.isSafeInteger(bytes)) throw new InvalidArgumentError("Give a size such as 4096, 512MiB or 20GiB.");
  return bytes;
}

export function integerBetween(min: number, max: number): (text: string) => number {
  return (text) => {
    const value = /^\d+$/.test(text.trim()) ? Number(text) : NaN;
    if (!(value >= min && value <= max)) throw new InvalidArgumentError(`Give a whole number from ${min} to ${max}.`);
    return value;
  };
}

export function dataDirectoryOption(): Option {
  return new Option("--data-dir <dir>", "where Varve keeps its state").env("VARVE_DATA_DIR").default("/var/lib/varve");
}
