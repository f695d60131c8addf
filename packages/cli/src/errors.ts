/** A failure that the user can mend. Its code keeps the stack out of sight. */
export class CliError extends Error {
  readonly code = "CLI";
  /** The server's status, if it refused. */
  readonly status: number | undefined;

  constructor(message: string, options?: ErrorOptions & { readonly status?: number }) {
    super(message, options);
    this.status = options?.status;
  }
}
