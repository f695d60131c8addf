import type { Sandbox } from "e2b";
import { vi } from "vitest";

/** Gives the trimmed output of a command that must succeed. */
export async function sh(sandbox: Sandbox, command: string): Promise<string> {
  return (await sandbox.commands.run(command, { timeoutMs: 0 })).stdout.trim();
}

/** Retries a check until it holds. The limit only ends a test that would hang. */
export function eventually<T>(check: () => T | Promise<T>): Promise<T> {
  return vi.waitFor(check, { timeout: 90_000, interval: 50 });
}

export async function forkOf(sandbox: Sandbox, count: number, options = {}): Promise<Sandbox[]> {
  return (await sandbox.fork({ count, timeoutMs: 600_000, ...options })).map((child) => {
    if (child instanceof Error) throw child;
    return child;
  });
}

/** A process that keeps blocks in memory alone: `put` fills one from a seed, and `dump` checks and lists them all. */
const KEEPER = `
import random, sys
blocks = {}
def make(seed): return bytearray(random.Random(seed).randbytes(300_000) if seed else 300_000)
while True:
    with open('/dev/shm/in') as pipe: words = pipe.read().split()
    if words[:1] == ['put']:
        key, seed = words[1], int(words[2])
        blocks.setdefault(key, [seed, make(seed)])[1][:] = make(seed)
        blocks[key][0] = seed
    with open('/dev/shm/out', 'w') as pipe:
        pipe.write(' '.join(f'{k}={s if b == make(s) else None}' for k, (s, b) in sorted(blocks.items())))
`;

export async function startKeeper(sandbox: Sandbox): Promise<void> {
  await sandbox.files.write("/dev/shm/keeper.py", KEEPER);
  await sh(
    sandbox,
    "mkfifo /dev/shm/in /dev/shm/out; setsid python -S /dev/shm/keeper.py >/dev/null 2>&1 </dev/null &",
  );
}

/** Gives `KEY=SEED` for each of the keeper's blocks, with `None` for one that has changed. Seed 0 means zeros. */
export function askKeeper(sandbox: Sandbox, request = "dump"): Promise<string> {
  return sh(sandbox, `echo ${request} >/dev/shm/in; read -r answer </dev/shm/out; echo "$answer"`);
}
