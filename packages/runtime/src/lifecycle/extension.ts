/** Opaque to Varve. */
export type ExtensionParams = Readonly<Record<string, unknown>>;

export interface ExtensionStart {
  readonly sandboxId: string;
  /** New for each VM that the sandbox has. */
  readonly instanceId: string;
  /** Whether the guest boots. Otherwise its memory is restored. */
  readonly fresh: boolean;
  readonly networkNamespacePath: string;
  /** Where the host reaches the guest, if guests have a network. */
  readonly hostAddress: string | undefined;
  readonly params: ExtensionParams | undefined;
}

/** An operator's own service, which hears of each start and stop. A failure ends the operation, except in `stopped`. */
export interface Extension {
  /** Called before the sandbox runs. A fresh start takes the arguments onto its kernel's command line. */
  starting(start: ExtensionStart): Promise<{ readonly bootArguments?: readonly string[] }>;
  stopped(stop: Pick<ExtensionStart, "sandboxId" | "instanceId">): Promise<void>;
  /** Gives the whole new parameters. */
  patchParams(request: { readonly sandboxId: string; readonly patch: unknown }): Promise<ExtensionParams>;
}
