// The entry point of a job's process.

import { codeOf, messageOf } from "@varve/native/portable";
import { ImageError } from "../errors.ts";
import { ParentDevice, receiveStart, send } from "./channel.ts";

try {
  const { request, deviceSizes } = receiveStart();
  const devices = deviceSizes.map((size, device) => new ParentDevice(device, size));
  if (request.kind === "convert") {
    const { convertLayer } = await import("../convert/job.ts");
    send({ output: await convertLayer(request, devices[0]) });
  } else {
    const { compareDevices } = await import("../diff/job.ts");
    for (const output of compareDevices(request, devices[0], devices[1])) send({ output });
  }
  send({ done: true });
} catch (error) {
  const code = codeOf(error);
  if (code === undefined) throw error;
  const fallback = code.startsWith("EXT4_") ? "IMAGE_INVALID" : "IMAGE_LOCAL";
  send({ error: { code: error instanceof ImageError ? error.code : fallback, message: messageOf(error) } });
}
