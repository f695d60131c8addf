import { Progress } from "../progress.ts";

const CONCURRENT_FILES = 6;

/** Moves a few files at a time, and starts no more after one has failed. */
export async function transferAll<File extends { readonly size: bigint }>(
  label: string,
  files: readonly File[],
  transfer: (file: File, onChunk: (chunk: { length: number }) => void) => Promise<void>,
): Promise<void> {
  using progress = new Progress();
  const totalBytes = files.reduce((sum, { size }) => sum + Number(size), 0);
  let doneBytes = 0;
  const onChunk = ({ length }: { length: number }): void => {
    doneBytes += length;
    progress.update(label, doneBytes, totalBytes);
  };
  const failures: unknown[] = [];
  const queue = files.values();
  const work = async (): Promise<void> => {
    for (const file of queue) {
      if (failures.length === 0) await transfer(file, onChunk).catch((error) => failures.push(error));
    }
  };
  await Promise.all(Array.from({ length: CONCURRENT_FILES }, work));
  if (failures.length > 0) throw failures[0];
}

export function warnOfSkipped(path: string): void {
  console.error(`varve: skipping ${JSON.stringify(path)}, which is not a file, a directory or a link`);
}
