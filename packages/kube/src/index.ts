export { type ControllerOptions, runController } from "./controller.ts";
