import { DirectoryLayerStore, type Layer, type LayerFile } from "../../src/index.ts";
import { scratch } from "./files.ts";

/** A store of the test's own, which counts the layers that it had to have made. */
export class CountingStore extends DirectoryLayerStore {
  readonly directory: string;
  produced = 0;

  constructor(directory = scratch()()) {
    super(directory);
    this.directory = directory;
  }

  override obtain(
    key: string,
    produce: (directory: string) => Promise<LayerFile>,
    signal?: AbortSignal,
  ): Promise<Layer> {
    const counted = (directory: string): Promise<LayerFile> => {
      this.produced++;
      return produce(directory);
    };
    return super.obtain(key, counted, signal);
  }
}
