import type { Content } from "../content.ts";
import { newToken } from "../ids.ts";
import type { Identity } from "../machine/agent-link.ts";
import type { Settings } from "../model.ts";
import type { NetworkLink } from "../network/link.ts";

/** A capture keeps the sandbox's variables, since the processes in it were started with them. */
export function withEnvironment(content: Content, { env }: Settings): Content {
  return { ...content, env: { ...content.env, ...env } };
}

export function identityOf(id: string, settings: Settings, content: Content): Identity {
  const { defaults, env } = withEnvironment(content, settings);
  const own = { E2B_SANDBOX: "true", E2B_SANDBOX_ID: id, E2B_TEMPLATE_ID: settings.templateId };
  return { hostname: id, defaults: { ...defaults, env: { ...defaults.env, ...env, ...own } } };
}

export async function openLink(link: NetworkLink, { network = {}, resolvedNames, bandwidth }: Settings): Promise<void> {
  if (bandwidth) await link.limit(bandwidth);
  await link.apply(network, resolvedNames);
}

/** For the next machine that runs this memory, which may still hold the addresses of allowed domains. */
export function withResolvedNames(settings: Settings, link: NetworkLink): Settings {
  return { ...settings, resolvedNames: link.resolved() };
}

/** What a fork's child takes from its parent. */
export function childSettings(settings: Settings): Settings {
  return {
    ...settings,
    request: undefined,
    accessToken: settings.accessToken && newToken(),
    trafficToken: settings.trafficToken && newToken(),
  };
}
