/** A failure that the user can mend. Its code keeps the stack out of sight. */
export class CliError extends Error {
  readonly code = "CLI";
  /** The server's status, if it refused. */
  readonly status: number | undefined;
  /** The server, or the node behind a gateway, did not answer. It may be restarting. */
  readonly isAway: boolean;

  constructor(message: string, options?: ErrorOptions & { readonly status?: number; readonly isAway?: boolean }) {
    super(message, options);
    this.status = options?.status;
    this.isAway = options?.isAway ?? false;
  }
}
