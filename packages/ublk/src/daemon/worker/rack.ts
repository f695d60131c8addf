import { constants } from "node:os";
import { DeviceError } from "../../errors.ts";
import { BAY_BYTES, RACK_BYTES } from "../../limits.ts";
import type { CheckedTarget, Status } from "../../serving/checked-target.ts";
import type { BlockTarget } from "../../target.ts";

const { EIO, ENOSPC } = constants.errno;

interface Occupant {
  readonly target: CheckedTarget;
  readonly requests: Set<Promise<Status>>;
}

/** One worker's drives by rack and bay. They are kept apart from the racks, because either may be there first or last. */
export class Bays {
  readonly #racks = new Map<number, Map<number, Occupant>>();

  of(rack: number): ReadonlyMap<number, Occupant> | undefined {
    return this.#racks.get(rack);
  }

  /** Gives the function that empties the bay, which resolves when the drive's last request has ended. */
  insert(rack: number, number: number, target: CheckedTarget): () => Promise<void> {
    const bays = this.#racks.get(rack) ?? new Map<number, Occupant>();
    if (bays.has(number)) throw new DeviceError("DEVICE_BUSY", `Bay ${number} has a drive. Choose another bay.`);
    const occupant: Occupant = { target, requests: new Set() };
    this.#racks.set(rack, bays.set(number, occupant));
    return async () => {
      if (bays.get(number) !== occupant) return;
      bays.delete(number);
      if (bays.size === 0) this.#racks.delete(rack);
      await Promise.all(occupant.requests);
    };
  }
}

/** Only a full host disk may pass for one, because a VMM halts its guest at that until there is space. */
function check(status: Status): void {
  if (status !== 0) throw new DeviceError(status === ENOSPC ? "ENOSPC" : "EIO", "A bay failed a request.");
}

async function ask({ target, requests }: Occupant, request: (target: CheckedTarget) => Promise<Status>): Promise<void> {
  const answer = request(target);
  requests.add(answer);
  const status = await answer;
  requests.delete(answer);
  check(status);
}

/** Drives side by side in one device. What lies in no drive reads as zeros, and cannot be written. */
export class Rack implements BlockTarget {
  readonly size = RACK_BYTES;
  readonly #bays: Bays;
  readonly #serial: number;

  constructor(bays: Bays, serial: number) {
    this.#bays = bays;
    this.#serial = serial;
  }

  tryRead(position: number, length: number, target: Uint8Array, offset: number): boolean {
    return this.#driveAt(position)?.target.tryRead(position % BAY_BYTES, length, target, offset) === true;
  }

  async read(position: number, length: number, target: Uint8Array, offset: number): Promise<void> {
    for (let done = 0; done < length; ) {
      const start = (position + done) % BAY_BYTES;
      const drive = this.#driveAt(position + done);
      const step = Math.min(length - done, (drive?.target.size ?? BAY_BYTES) - start);
      if (drive) await ask(drive, (disk) => disk.read(start, step, target, offset + done));
      else target.fill(0, offset + done, offset + done + step);
      done += step;
    }
  }

  tryWrite(position: number, length: number, source: Uint8Array, offset: number): boolean {
    return this.#driveAt(position)?.target.tryWrite(position % BAY_BYTES, length, source, offset) === true;
  }

  write(position: number, length: number, source: Uint8Array, offset: number): Promise<void> {
    return this.#change(position, length, (disk, start) => disk.write(start, length, source, offset, false));
  }

  writeZeroes(position: number, length: number): Promise<void> {
    return this.#change(position, length, (disk, start) => disk.writeZeroes(start, length, false));
  }

  discard(position: number, length: number): Promise<void> {
    return this.#change(position, length, (disk, start) => disk.discard(start, length));
  }

  /** A flush names no place, so it goes to every writable drive. */
  async flush(): Promise<void> {
    const writable = [...(this.#bays.of(this.#serial)?.values() ?? [])].filter(({ target }) => !target.readOnly);
    const flushes = writable.map((drive) => ask(drive, (disk) => disk.flush()));
    await Promise.allSettled(flushes);
    await Promise.all(flushes);
  }

  #driveAt(position: number): Occupant | undefined {
    const drive = this.#bays.of(this.#serial)?.get(Math.floor(position / BAY_BYTES));
    return drive && position % BAY_BYTES < drive.target.size ? drive : undefined;
  }

  async #change(
    position: number,
    length: number,
    change: (disk: CheckedTarget, start: number) => Promise<Status>,
  ): Promise<void> {
    const drive = this.#driveAt(position);
    const start = position % BAY_BYTES;
    if (!drive || start + length > drive.target.size) return check(EIO);
    await ask(drive, (disk) => change(disk, start));
  }
}
