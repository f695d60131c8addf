import type { Content } from "../content.ts";
import { newToken } from "../ids.ts";
import type { Identity } from "../machine/agent-link.ts";
import type { Settings } from "../model.ts";

/** A capture keeps the sandbox's variables, since the processes in it were started with them. */
export function withEnvironment(content: Content, { env }: Settings): Content {
  return { ...content, env: { ...content.env, ...env } };
}

export function identityOf(id: string, settings: Settings, content: Content): Identity {
  const { defaults, env } = withEnvironment(content, settings);
  const own = { E2B_SANDBOX: "true", E2B_SANDBOX_ID: id, E2B_TEMPLATE_ID: settings.templateId };
  return { hostname: id, defaults: { ...defaults, env: { ...defaults.env, ...env, ...own } } };
}

export function withOwnTokens(settings: Settings): Settings {
  return {
    ...settings,
    accessToken: settings.accessToken && newToken(),
    trafficToken: settings.trafficToken && newToken(),
  };
}
