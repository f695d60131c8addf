const FLAGS = { file: "0", hardlink: "1", symlink: "2", character: "3", block: "4", directory: "5", fifo: "6" };

/** Strings are bytes, as Latin-1. */
export interface Entry {
  path: string;
  type?: keyof typeof FLAGS;
  data?: string | Buffer;
  link?: string;
  mode?: number;
  device?: [major: number, minor: number];
  /** Records of a pax header, such as `uid`, `mtime` or `SCHILY.xattr.NAME`. */
  pax?: Record<string, string>;
}

export const file = (path: string, data: string | Buffer = path): Entry => ({ path, data });
export const directory = (path: string, mode = 0o755): Entry => ({ path, type: "directory", mode });
export const symlink = (path: string, link: string): Entry => ({ path, type: "symlink", link });
export const hardlink = (path: string, link: string): Entry => ({ path, type: "hardlink", link });

/** Writes exactly what it is given, which no archiver would. */
export function tar(entries: Entry[]): Buffer {
  return Buffer.concat([...entries.flatMap(encode), Buffer.alloc(1024)]);
}

function encode(entry: Entry): Buffer[] {
  const { path, link = "", type = "file" } = entry;
  const pax = { ...(path.length > 100 && { path }), ...(link.length > 100 && { linkpath: link }), ...entry.pax };
  const records = Object.entries(pax).map(([key, value]) => {
    const rest = ` ${key}=${value}\n`;
    return `${rest.length + String(rest.length + String(rest.length).length).length}${rest}`;
  });
  const extension = records.length > 0 ? member({ path: "pax", data: records.join("") }, "x") : [];
  return [...extension, ...member(entry, FLAGS[type])];
}

function member({ path, data = "", link = "", mode = 0o644, device = [0, 0] }: Entry, flag: string): Buffer[] {
  const body = typeof data === "string" ? Buffer.from(data, "latin1") : data;
  const header = Buffer.alloc(512);
  const octal = (value: number, at: number, length: number): number =>
    header.write(value.toString(8).padStart(length - 1, "0"), at);
  header.write(path, 0, 100, "latin1");
  octal(mode, 100, 8);
  octal(0, 108, 8);
  octal(0, 116, 8);
  octal(body.length, 124, 12);
  octal(1_500_000_000, 136, 12);
  header.write(`        ${flag}`, 148);
  header.write(link, 157, 100, "latin1");
  header.write("ustar\x0000", 257);
  octal(device[0], 329, 8);
  octal(device[1], 337, 8);
  octal(
    header.reduce((sum, byte) => sum + byte, 0),
    148,
    8,
  );
  return [header, body, Buffer.alloc(-body.length & 511)];
}
