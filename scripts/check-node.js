// Plain JavaScript, since the Node that it turns away cannot run TypeScript.
import { readFileSync } from "node:fs";

const oldest = JSON.parse(readFileSync(new URL("../package.json", import.meta.url), "utf8")).engines.node.slice(2);
if (process.versions.node.localeCompare(oldest, "en", { numeric: true }) < 0) {
  console.error(
    `Varve needs Node ${oldest} or later, and this is ${process.versions.node}. Get it from nodejs.org. In a checkout, 'npm run setup' does that.`,
  );
  process.exit(1);
}
