import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import type { FileChange, Guest, GuestUser } from "@varve/runtime";
import { invalid, type Service, streamOf, visit } from "./call.ts";
import { type EntryInfo, entryInfoOf, METADATA_PREFIX } from "./entry-info.ts";
import { type Filesystem, FileType, type WatchDirResponseSchema } from "./gen/filesystem_pb.ts";
import { type PolledWatchers, WatchedDirectory } from "./watchers.ts";

async function describe(guest: Guest, user: GuestUser, path: string): Promise<EntryInfo> {
  return entryInfoOf(await guest.files.stat(path, { attributePrefix: METADATA_PREFIX }), user);
}

export function createFilesystemService(watchers: PolledWatchers): Service<typeof Filesystem> {
  return {
    async stat({ path }, call) {
      const { guest, user } = await visit(call);
      return { entry: await describe(guest, user, user.resolvePath(path)) };
    },

    async makeDir(request, call) {
      const { guest, user } = await visit(call);
      const path = user.resolvePath(request.path);
      const isNew = await guest.files.makeDirectory(path, user.account);
      const entry = await describe(guest, user, path);
      if (isNew) return { entry };
      if (entry.type !== FileType.DIRECTORY) throw invalid(`${path} exists, and is not a directory.`);
      throw new ConnectError(`The directory ${path} exists already.`, Code.AlreadyExists);
    },

    async move({ source, destination }, call) {
      if (!source || !destination) throw invalid("source and destination must each be a path.");
      const { guest, user } = await visit(call);
      await guest.files.move(user.resolvePath(source), user.resolvePath(destination), user.account);
      return { entry: await describe(guest, user, user.resolvePath(destination)) };
    },

    async listDir({ path, depth }, call) {
      const { guest, user } = await visit(call);
      const options = { attributePrefix: METADATA_PREFIX, signal: call.signal };
      const entries = await guest.files.list(user.resolvePath(path), depth || 1, options);
      return { entries: entries.map((entry) => entryInfoOf(entry, user)) };
    },

    async remove({ path }, call) {
      // Elsewhere an empty path is the working directory, which nobody means to remove.
      if (!path) throw invalid("path must name what to remove.");
      const { guest, user } = await visit(call);
      await guest.files.remove(user.resolvePath(path), call.signal);
      return {};
    },

    async watchDir(request, call) {
      const { guest, user } = await visit(call);
      const directory = new WatchedDirectory(request, user);
      return streamOf<FileChange, MessageInitShape<typeof WatchDirResponseSchema>>(call, await directory.start(guest), {
        first: { event: { case: "start", value: {} } },
        keepalive: { event: { case: "keepalive", value: {} } },
        of: async (change) => ({ event: { case: "filesystem", value: await directory.eventOf(guest, change) } }),
      });
    },

    async createWatcher(request, call) {
      const { sandboxId, guest, user } = await visit(call);
      return { watcherId: await watchers.create(sandboxId, guest, new WatchedDirectory(request, user)) };
    },

    getWatcherEvents({ watcherId }, call) {
      return { events: watchers.drain(call.sandboxId, watcherId) };
    },

    removeWatcher({ watcherId }, call) {
      watchers.remove(call.sandboxId, watcherId);
      return {};
    },
  };
}
