// AgentENV's hooks: the operator's own service hears of each start and stop.
import { type Extension, RuntimeError } from "@varve/runtime";
import { z } from "zod";
import { extensionParams } from "./control/requests.ts";

const HOOK_MS = 5000;
const REPLY_BYTES_MAX = 2 ** 20;
const SHOWN_CHARACTERS_MAX = 300;

const startReply = z.object({ extraBootArgs: z.string().max(1024).nullish() });
const patchReply = z.object({ customExtensionParams: extensionParams.nullish() });

function failure(hook: string, what: string, cause?: unknown): RuntimeError {
  const message = `The extension's hook "${hook}" ${what}. Check the service at the server's --extension-url.`;
  return new RuntimeError("EXTENSION_FAILED", message, { cause });
}

async function textOf({ body }: Response): Promise<string> {
  const chunks: Uint8Array[] = [];
  let bytes = 0;
  for await (const chunk of body ?? []) {
    bytes += chunk.length;
    if (bytes > REPLY_BYTES_MAX) throw new RangeError(`more than ${REPLY_BYTES_MAX} bytes`);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks).toString();
}

function parse<Reply>(hook: string, text: string, schema: z.ZodType<Reply>): Reply {
  try {
    return schema.parse(JSON.parse(text.trim() || "{}"));
  } catch (cause) {
    const fault = cause instanceof z.ZodError ? z.prettifyError(cause).replace(/\s+/g, " ") : "it is not JSON";
    throw failure(hook, `gave a reply that cannot be used: ${fault}`, cause);
  }
}

/** Posts to `URL/sandbox-hook/NAME`. A user and password in the URL go as basic authentication. */
export function httpExtension(url: string): Extension {
  const base = URL.parse(url);
  if (!base || !/^https?:$/.test(base.protocol)) {
    throw new RuntimeError("BAD_REQUEST", "Give --extension-url as a URL such as http://127.0.0.1:9000.");
  }
  const hooks = `${base.origin}${base.pathname.replace(/\/$/, "")}/sandbox-hook`;
  const login =
    base.username && Buffer.from(unescape(`${base.username}:${base.password}`), "latin1").toString("base64");
  const headers = { "content-type": "application/json", ...(login && { authorization: `Basic ${login}` }) };

  async function call(hook: string, body: object): Promise<string> {
    const signal = AbortSignal.timeout(HOOK_MS);
    let status: number;
    let text: string;
    try {
      const response = await fetch(`${hooks}/${hook}`, {
        method: "POST",
        headers,
        body: JSON.stringify(body),
        signal,
        redirect: "manual",
      });
      [status, text] = [response.status, await textOf(response)];
    } catch (cause) {
      if (cause instanceof RangeError) throw failure(hook, `answered with ${cause.message}`, cause);
      throw failure(hook, signal.aborted ? `did not answer within ${HOOK_MS / 1000} s` : "could not be reached", cause);
    }
    if (status < 300) return text;
    const said = text.trim().slice(0, SHOWN_CHARACTERS_MAX);
    // It has judged the caller's parameters.
    if ([400, 422].includes(status))
      throw new RuntimeError("BAD_REQUEST", `customExtensionParams: the extension refused them: ${said}`);
    throw failure(hook, `answered ${status}`);
  }

  return {
    async starting({ sandboxId, instanceId, fresh, networkNamespacePath, hostAddress, params }) {
      const hook = fresh ? "start-fresh" : "start-resume";
      const text = await call(hook, {
        sandboxId,
        sandboxInstanceId: instanceId,
        networkNamespacePath,
        // Services require an address, also when guests have no network.
        hostInteractionIp: hostAddress ?? "0.0.0.0",
        customExtensionParams: params,
      });
      return fresh ? { bootArguments: parse(hook, text, startReply).extraBootArgs?.split(/\s+/).filter(Boolean) } : {};
    },
    async stopped({ sandboxId, instanceId }) {
      await call("stop", { sandboxId, sandboxInstanceId: instanceId });
    },
    async patchParams({ sandboxId, patch }) {
      return (
        parse("patch-params", await call("patch-params", { sandboxId, patch }), patchReply).customExtensionParams ?? {}
      );
    },
  };
}
