export { ApiServer, type ServeOptions } from "./server.ts";
