import type { Client } from "../client.ts";

/** It makes whatever it needs, so any can follow any other. */
export interface Operation {
  readonly name: string;
  /** Its share of the mix. Those that boot a kernel have little. */
  readonly weight: number;
  run(client: Client): Promise<unknown>;
}
