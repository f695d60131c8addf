export { httpExtension } from "./extension.ts";
export { ApiServer, type Front, type ServeOptions } from "./server.ts";
