// Preloaded in the lab guest. Stripping types there is slow, so it loads what the host has stripped instead.
import { readFileSync } from "node:fs";
import { registerHooks } from "node:module";
import { fileURLToPath } from "node:url";

registerHooks({
  load(url, context, nextLoad) {
    if (!url.startsWith("file:") || !url.endsWith(".ts")) return nextLoad(url, context);
    try {
      return { format: "module", source: readFileSync(`/lab/stripped${fileURLToPath(url)}`), shortCircuit: true };
    } catch {
      return nextLoad(url, context);
    }
  },
});
