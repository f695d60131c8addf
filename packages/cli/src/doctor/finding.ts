/** With a warning the server runs, but lacks something. With a failure it does not. */
export type Finding =
  | { readonly status: "ok"; readonly detail: string }
  | { readonly status: "warn" | "fail"; readonly detail: string; readonly mend: string };

export const ok = (detail: string): Finding => ({ status: "ok", detail });
export const warn = (detail: string, mend: string): Finding => ({ status: "warn", detail, mend });
export const fail = (detail: string, mend: string): Finding => ({ status: "fail", detail, mend });
