import type { Api, RouteContext } from "./api.ts";
import { addJobRoutes } from "./job-routes.ts";
import { addSandboxRoutes } from "./sandbox-routes.ts";
import { addSnapshotRoutes } from "./snapshot-routes.ts";

export function addRoutes(api: Api, context: RouteContext): void {
  addSandboxRoutes(api, context.runtime.sandboxes, context.domain);
  addSnapshotRoutes(api, context.runtime);
  addJobRoutes(api, context.runtime);
}
