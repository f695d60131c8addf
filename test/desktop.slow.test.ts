import { once } from "node:events";
import { writeFile } from "node:fs/promises";
import { Sandbox } from "@e2b/desktop";
import { Agent, fetch, WebSocket } from "undici";
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from "vitest";
import { serverWith } from "./support/built-ins.ts";
import { sh } from "./support/guests.ts";
import type { TestServer } from "./support/server.ts";

const [WIDTH, HEIGHT] = [1024, 720];

/** Each look takes processor time from an emulated desktop, which needs all that it has. */
const eventually = <T>(check: () => Promise<T>): Promise<T> => vi.waitFor(check, { timeout: 400_000, interval: 3000 });

let server: TestServer;
let desktop: Sandbox;

beforeAll(async () => {
  server = await serverWith("desktop");
  desktop = await Sandbox.create({ ...server.sdk, resolution: [WIDTH, HEIGHT], timeoutMs: 3600_000 });
}, 1800_000);
afterAll(() => server?.[Symbol.asyncDispose]());

test("an agent clicks, types, and sees the result", { timeout: 900_000 }, async () => {
  expect(await desktop.getScreenSize()).toEqual({ width: WIDTH, height: HEIGHT });
  for (const part of ["xfdesktop", "xfce4-panel"]) await eventually(() => desktop.getApplicationWindows(part));
  await desktop.launch("xfce4-terminal");
  const [terminal] = await eventually(() => desktop.getApplicationWindows("xfce4-terminal"));

  // Only a click takes the focus away, and only a click brings it back.
  await eventually(async () => expect(await desktop.getCurrentWindowId()).toBe(terminal));
  await desktop.leftClick(WIDTH - 10, HEIGHT - 10);
  await eventually(async () => expect(await desktop.getCurrentWindowId()).not.toBe(terminal));
  const before = await desktop.screenshot();
  await desktop.leftClick(WIDTH / 2, HEIGHT / 2);
  await eventually(async () => expect(await desktop.getCurrentWindowId()).toBe(terminal));

  expect(await sh(desktop, "xset q")).toMatch(/auto repeat: +off/);
  await desktop.write('echo "Typed into $(hostname)" | tee typed.txt');
  await desktop.press("enter");
  await eventually(async () => expect(await desktop.files.read("typed.txt")).toBe(`Typed into ${desktop.sandboxId}\n`));
  const screenshot = Buffer.from(await desktop.screenshot());
  expect([screenshot.toString("latin1", 1, 4), screenshot.readUInt32BE(16), screenshot.readUInt32BE(20)]).toEqual([
    "PNG",
    WIDTH,
    HEIGHT,
  ]);
  expect(screenshot.equals(before)).toBe(false);
  if (process.env.VARVE_SCREENSHOT) await writeFile(process.env.VARVE_SCREENSHOT, screenshot);
});

test("the screen can be viewed through the proxy", { timeout: 900_000 }, async () => {
  await desktop.stream.start();
  // As a browser would ask. The test server has no TLS, and no DNS knows its sandboxes' names.
  const page = new URL(desktop.stream.getUrl().replace("https:", "http:"));
  const dispatcher = new Agent({
    connect: { lookup: (_name, _options, found) => found(null, [{ address: "127.0.0.1", family: 4 }]) },
  });
  onTestFinished(() => dispatcher.destroy());
  expect(await (await fetch(page, { dispatcher })).text()).toContain("<title>noVNC</title>");
  expect((await fetch(new URL("core/rfb.js", page), { dispatcher })).status).toBe(200);

  const socket = new WebSocket(`ws://${page.host}/websockify`, { dispatcher, protocols: ["binary"] });
  socket.binaryType = "arraybuffer";
  let received = Buffer.alloc(0);
  socket.addEventListener("message", ({ data }) => {
    received = Buffer.concat([received, Buffer.from(data)]);
  });
  const closed = new AbortController();
  socket.addEventListener("close", ({ code }) => closed.abort(new Error(`The viewer's socket closed with ${code}.`)));
  const take = async (bytes: number): Promise<Buffer> => {
    while (received.length < bytes) await once(socket, "message", { signal: closed.signal });
    const taken = received.subarray(0, bytes);
    received = received.subarray(bytes);
    return taken;
  };

  // RFB's handshake with no password, by RFC 6143.
  const version = await take(12);
  expect(version.toString()).toBe("RFB 003.008\n");
  socket.send(version);
  expect([...(await take((await take(1))[0]))]).toContain(1);
  socket.send(Uint8Array.of(1));
  expect((await take(4)).readUInt32BE()).toBe(0);
  socket.send(Uint8Array.of(1));
  const screen = await take(24);
  expect([screen.readUInt16BE(0), screen.readUInt16BE(2)]).toEqual([WIDTH, HEIGHT]);
  await take(screen.readUInt32BE(20));

  // One raw pixel of the desktop's own colour. The server may add other rectangles, as for the pointer.
  const [x, y] = [4, 700];
  await eventually(async () => {
    socket.send(Uint8Array.of(3, 0, 0, x, y >> 8, y & 0xff, 0, 1, 0, 1));
    let colour: number[] = [];
    for (let count = (await take(4)).readUInt16BE(2); count > 0; count--) {
      const head = await take(12);
      const [left, top, width, height] = [0, 2, 4, 6].map((at) => head.readUInt16BE(at));
      const pixels = await take(4 * width * height);
      if (x < left || x >= left + width || y < top || y >= top + height) continue;
      const [blue, green, red] = pixels.subarray(4 * ((y - top) * width + x - left));
      colour = [red, green, blue];
    }
    expect(colour).toEqual([40, 79, 107]);
  });
  socket.close();

  await desktop.stream.stop();
  await eventually(async () => expect(await sh(desktop, "ss -Hltn")).toBe(""));
});
