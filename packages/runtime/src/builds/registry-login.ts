import { messageOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";
import type { ImageAccess } from "./image-content.ts";

const AWS_REGION = /^[a-z]{2,4}(-[a-z]+)+-\d+$/;

/** As E2B's SDKs give it. */
export type RegistryLogin =
  | { readonly type: "registry"; readonly username: string; readonly password: string }
  | { readonly type: "gcp"; readonly serviceAccountJson: string }
  | {
      readonly type: "aws";
      readonly awsAccessKeyId: string;
      readonly awsSecretAccessKey: string;
      readonly awsRegion: string;
    };

export async function credentialsOf(
  login: RegistryLogin | undefined,
  signal: AbortSignal,
): Promise<ImageAccess["credentials"]> {
  if (!login) return undefined;
  if (login.type === "registry") return { username: login.username, password: login.password };
  if (login.type === "gcp") return { username: "_json_key", password: login.serviceAccountJson };

  // The region becomes part of a host name.
  if (!AWS_REGION.test(login.awsRegion)) throw new RuntimeError("BAD_REQUEST", "An AWS region looks like us-east-1.");
  const { ECRClient, GetAuthorizationTokenCommand } = await import("@aws-sdk/client-ecr");
  const credentials = { accessKeyId: login.awsAccessKeyId, secretAccessKey: login.awsSecretAccessKey };
  const client = new ECRClient({ region: login.awsRegion, credentials });
  try {
    const { authorizationData } = await client.send(new GetAuthorizationTokenCommand(), { abortSignal: signal });
    const token = Buffer.from(authorizationData?.[0]?.authorizationToken ?? "", "base64").toString();
    const [username, ...password] = token.split(":");
    return { username, password: password.join(":") };
  } catch (error) {
    signal.throwIfAborted();
    throw new RuntimeError("BAD_REQUEST", `AWS gave no login for its registry: ${messageOf(error)}`);
  } finally {
    client.destroy();
  }
}
