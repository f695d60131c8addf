import { RuntimeError } from "@varve/runtime";
import { ConsecutiveBreaker, circuitBreaker, handleWhen, retry } from "cockatiel";
import { type IOptions, isRecoverableError } from "etcd3";

export interface EtcdSettings {
  /** `http[s]://HOST:PORT` of some of its members. */
  readonly endpoints: readonly string[];
  /** Lets clusters share an etcd. By default `/varve`. */
  readonly prefix?: string;
  /** PEM. By default the system's authorities, and no client certificate. */
  readonly ca?: string;
  readonly cert?: string;
  readonly key?: string;
  readonly user?: string;
  readonly password?: string;
}

export const CALL_MS = 5000;
const RETRY_MEMBER_MS = 500;

function checkedEndpoint(text: string): string {
  const url = URL.parse(text);
  if (url && /^https?:$/.test(url.protocol) && !url.username && !url.password && url.pathname === "/") {
    return `${url.protocol}//${url.hostname}:${url.port || (/:(80|443)\/?$/.exec(text)?.[1] ?? 2379)}`;
  }
  // Not repeated, as it may hold a password.
  throw new RuntimeError("BAD_REQUEST", "--etcd takes addresses such as http://10.0.0.1:2379, with no login or path.");
}

export function clientOptions({ endpoints, ca, cert, key, user, password }: EtcdSettings): IOptions {
  const hosts = endpoints.map(checkedEndpoint);
  const secure = hosts.filter((host) => host.startsWith("https:")).length;
  const faults: [boolean, string][] = [
    [hosts.length === 0, "--etcd needs an address."],
    [secure > 0 && secure < hosts.length, "The addresses of --etcd must be all http or all https."],
    [secure === 0 && Boolean(ca ?? cert), "--etcd-ca and --etcd-cert need https addresses in --etcd."],
    [!cert !== !key, "Give both --etcd-cert and --etcd-key, or neither."],
    [Boolean(cert && !ca), "--etcd-cert needs --etcd-ca."],
    [!user !== !password, "Give both etcd's user and its password, or neither."],
  ];
  for (const [found, message] of faults) if (found) throw new RuntimeError("BAD_REQUEST", message);
  const pem = (text: string | undefined): Buffer | undefined => (text ? Buffer.from(text) : undefined);
  const recoverable = handleWhen(isRecoverableError);
  return {
    hosts,
    credentials: ca ? { rootCertificate: Buffer.from(ca), certChain: pem(cert), privateKey: pem(key) } : undefined,
    auth: user && password ? { username: user, password } : undefined,
    defaultCallOptions: ({ isStream }) => (isStream ? {} : { deadline: Date.now() + CALL_MS }),
    grpcOptions: {
      // Finds a watch whose member is cut off. etcd refuses pings that are under 5 s apart.
      "grpc.keepalive_time_ms": 10_000,
      "grpc.keepalive_timeout_ms": CALL_MS,
      "grpc.max_receive_message_length": -1,
      "grpc.max_reconnect_backoff_ms": 1000,
      "grpc.enable_http_proxy": 0,
    },
    faultHandling: {
      host: () => circuitBreaker(recoverable, { halfOpenAfter: RETRY_MEMBER_MS, breaker: new ConsecutiveBreaker(3) }),
      global: retry(recoverable, { maxAttempts: hosts.length - 1 }),
    },
  };
}
