/** What the contract needs of a test runner. Vitest runs it on the host, and Node's own, which starts faster, in the lab. */
export interface Runner {
  test(name: string, body: () => Promise<void>): unknown;
}
