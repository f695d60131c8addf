import { Batch, buffer, type Call, structure } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { O_SAFE, STATFS_BYTES, SYS } from "./linux.ts";

const TEXT_BYTES = 32 << 10;
/** The columns of /proc/stat that count idle time, and how many count any time only once. */
const CPU_COLUMNS = { idle: 3, waiting: 4, distinct: 8 };

/** What the guest says of itself, which need not be true. */
export interface GuestMetrics {
  readonly cpuCount: number;
  /** Of all its CPUs, since this connection last asked, or else since boot. */
  readonly cpuUsedPercent: number;
  readonly memoryTotalBytes: number;
  readonly memoryUsedBytes: number;
  readonly memoryCacheBytes: number;
  readonly diskTotalBytes: number;
  readonly diskUsedBytes: number;
}

export class Meter {
  readonly #channel: Channel;
  #last = { totalTicks: 0, idleTicks: 0, percent: 0 };

  constructor(channel: Channel) {
    this.#channel = channel;
  }

  async read(): Promise<GuestMetrics> {
    const batch = new Batch();
    const readText = (subject: string): Call => {
      const fd = batch.call(SYS.open, [subject, O_SAFE], { opens: "for-batch", subject });
      return batch.call(SYS.read, [fd, ...buffer(TEXT_BYTES)], { subject });
    };
    const texts = [readText("/proc/stat"), readText("/proc/meminfo")];
    const statfs = batch.call(SYS.statfs, ["/", structure(STATFS_BYTES)]);
    const results = await this.#channel.run(batch);
    const [stat, meminfo] = texts.map((call) => results.output(call).toString());
    const memory = (name: string): number => 1024 * Number(meminfo.match(`(?:^|\n)${name}: +(\\d{1,12})`)?.[1] ?? 0);
    const [blockBytes, blocks, freeBlocks] = [8, 16, 24].map((at) =>
      Number(results.output(statfs).readBigUInt64LE(at)),
    );
    return {
      cpuCount: stat.match(/^cpu\d/gm)?.length ?? 0,
      cpuUsedPercent: this.#cpuUsedPercent(stat),
      memoryTotalBytes: memory("MemTotal"),
      memoryUsedBytes: Math.max(0, memory("MemTotal") - memory("MemAvailable")),
      memoryCacheBytes: memory("Cached"),
      diskTotalBytes: blocks * blockBytes,
      diskUsedBytes: Math.max(0, blocks - freeBlocks) * blockBytes,
    };
  }

  #cpuUsedPercent(stat: string): number {
    const ticks = Array.from(stat.split("\n", 1)[0].matchAll(/\d{1,15}/g), Number).slice(0, CPU_COLUMNS.distinct);
    const totalTicks = ticks.reduce((sum, count) => sum + count, 0);
    const idleTicks = (ticks[CPU_COLUMNS.idle] ?? 0) + (ticks[CPU_COLUMNS.waiting] ?? 0);
    if (totalTicks > this.#last.totalTicks) {
      const used = 1 - (idleTicks - this.#last.idleTicks) / (totalTicks - this.#last.totalTicks);
      this.#last = { totalTicks, idleTicks, percent: Math.round(10_000 * Math.min(1, Math.max(0, used))) / 100 };
    }
    return this.#last.percent;
  }
}
