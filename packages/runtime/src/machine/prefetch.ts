import type { Attachment } from "@varve/ublk";
import type { Content } from "../model.ts";
import type { Host } from "./host.ts";
import type { Range } from "./page-map.ts";
import { loadTrace } from "./traces.ts";

/**
 * Has the block daemon get ahead of a starting VM, by what earlier starts read. The start never waits for this, and
 * reports a failure to attach by itself.
 */
export function prefetch(host: Host, content: Content, disk: Promise<Attachment>, memory?: Promise<Attachment>): void {
  const { store, daemon, background } = host;
  const isRemote = (layers: readonly string[]): boolean => layers.some((id) => store.blobs.locate(id).type !== "file");
  const remote = { disk: isRemote(content.disk), memory: isRemote(content.memory?.layers ?? []) };
  const warm = async (attaching: Promise<Attachment>, layers: readonly string[], ranges: Range[]): Promise<void> => {
    const lowers = layers.map((id) => store.blobs.locate(id));
    const attachment = await attaching.catch(() => undefined);
    if (attachment && ranges.length > 0) await daemon.warm({ lowers, ranges, attachment: attachment.id });
  };
  const preload = async (ranges: Range[]): Promise<void> => {
    const attachment = await memory?.catch(() => undefined);
    if (attachment && ranges.length > 0) await daemon.preload(attachment.id, ranges);
  };

  background.run("prefetch a snapshot", async () => {
    // Local layers need only the page cache filled for the first answer, which the template's trace has.
    const ids = content.traces.slice(0, remote.disk || remote.memory ? undefined : 1);
    using _lease = store.blobs.lease(ids);
    const traces = await Promise.all(ids.map((id) => loadTrace(store, id)));
    const firstAnswer = traces.flatMap((trace) => trace.firstAnswer);
    const memoryRanges = [...firstAnswer, ...traces.flatMap((trace) => trace.memory)];
    const diskRanges = traces.flatMap((trace) => (memory ? trace.disk : [...trace.boot, ...trace.disk]));
    await background.abandonable(
      Promise.all([
        preload(firstAnswer),
        memory && remote.memory && warm(memory, content.memory?.layers ?? [], memoryRanges),
        remote.disk && warm(disk, content.disk, diskRanges),
      ]),
    );
  });
}
