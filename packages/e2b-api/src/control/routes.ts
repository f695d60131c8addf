import { addTemplateRoutes } from "../templates/template-routes.ts";
import { addVolumeRoutes } from "../volumes/routes.ts";
import type { Api, RouteContext } from "./api.ts";
import { addClusterRoutes } from "./cluster-routes.ts";
import { addCreateRoutes } from "./create-routes.ts";
import { addJobRoutes } from "./job-routes.ts";
import { addLogRoutes, addMetricsRoutes } from "./journal-routes.ts";
import { addListRoutes } from "./list-routes.ts";
import { addNodeRoutes } from "./node-routes.ts";
import { addSandboxRoutes } from "./sandbox-routes.ts";
import { refuseSecrets } from "./secret-routes.ts";
import { addSnapshotRoutes } from "./snapshot-routes.ts";

export function addRoutes(api: Api, context: RouteContext): void {
  addCreateRoutes(api, context);
  addListRoutes(api, context);
  addSandboxRoutes(api, context);
  addMetricsRoutes(api, context);
  addLogRoutes(api, context);
  addSnapshotRoutes(api, context);
  addTemplateRoutes(api, context);
  addVolumeRoutes(api, context);
  addNodeRoutes(api, context);
  addClusterRoutes(api, context);
  addJobRoutes(api, context);
  refuseSecrets(api);
}
