import { RuntimeError } from "../errors.ts";

export const S3_ADDRESS_FORM = "s3://BUCKET[/PREFIX][?endpoint=https://HOST&region=NAME]";

export interface S3Address {
  readonly bucket: string;
  /** With no slash at either end. */
  readonly prefix: string;
  readonly endpoint?: string;
  readonly region?: string;
}

export const isEndpoint = (text: string): boolean => /^https?:\/\//.test(text);

/** Gives `undefined` for another form. A `#` is refused, since it would cut the prefix short and so widen it. */
export function parseS3Address(text: string): S3Address | undefined {
  const url = URL.parse(text);
  if (!url?.hostname || url.username || url.password || url.port || text.includes("#")) return undefined;
  const { endpoint, region, ...unknown } = Object.fromEntries(url.searchParams);
  if (Object.keys(unknown).length > 0 || (endpoint && !isEndpoint(endpoint))) return undefined;
  try {
    const prefix = decodeURIComponent(url.pathname).replaceAll(/^\/+|\/+$/g, "");
    return { bucket: url.hostname, prefix, endpoint, region };
  } catch {
    return undefined;
  }
}

/** A mistyped bucket must not become a directory, which would keep the data on this host alone. */
export function checkRepositoryAddress(address: string): void {
  const isSound = address.startsWith("s3://")
    ? parseS3Address(address)
    : !/^(s3:|[a-z][a-z0-9+.-]*:\/\/)/i.test(address);
  if (isSound) return;
  throw new RuntimeError("BAD_REQUEST", `A repository is a directory's path, or ${S3_ADDRESS_FORM}.`);
}
