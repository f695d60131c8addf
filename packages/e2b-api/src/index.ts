export { httpExtension } from "./extension.ts";
export { ApiServer, type ServeOptions } from "./server.ts";
