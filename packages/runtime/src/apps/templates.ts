// The templates that E2B's code interpreter and desktop SDKs ask for by default.
import { type DebianImage, ensureDebianImage, versionOf } from "../host/debian-image.ts";
import type { BuiltInTemplate } from "../snapshots/templates.ts";
import { INTERPRETER_PORT } from "./environment.ts";
import { desktopImage, interpreterImage } from "./images.ts";

function madeFrom(image: DebianImage): Pick<BuiltInTemplate, "version" | "image"> {
  return { version: versionOf(image), image: async (cache) => `oci:${await ensureDebianImage(cache, image)}` };
}

export async function appTemplates(): Promise<BuiltInTemplate[]> {
  return [
    {
      name: "code-interpreter-v1",
      ...madeFrom(await interpreterImage()),
      memoryMiB: 2048,
      // Code runs as root, as it does in E2B's.
      startCommand: ["sudo", "--preserve-env", "--set-home", "/opt/varve/interpreter/start"],
      readyCommand: ["curl", "--fail", "--silent", `http://127.0.0.1:${INTERPRETER_PORT}/health`],
    },
    {
      name: "desktop",
      ...madeFrom(await desktopImage()),
      memoryMiB: 4096,
      // The SDK starts the display itself, at the size that it was asked for.
      readyCommand: ["/opt/varve/preload-desktop"],
    },
  ];
}
