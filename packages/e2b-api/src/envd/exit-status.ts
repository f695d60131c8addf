// How envd words the end of a process. Clients compare the words.
import type { ProcessExit } from "@varve/runtime";

/** By number, from 1. */
const SIGNAL_NAMES = [
  ...["hangup", "interrupt", "quit", "illegal instruction", "trace/breakpoint trap", "aborted", "bus error"],
  ...["floating point exception", "killed", "user defined signal 1", "segmentation fault", "user defined signal 2"],
  ...["broken pipe", "alarm clock", "terminated"],
];

export interface End {
  readonly exitCode: number;
  readonly exited: boolean;
  readonly status: string;
  readonly error?: string;
}

export function endOf({ exitCode, signal }: ProcessExit): End {
  const status = signal ? `signal: ${SIGNAL_NAMES[signal - 1] ?? `signal ${signal}`}` : `exit status ${exitCode}`;
  return { exitCode: signal ? -1 : exitCode, exited: !signal, status, error: exitCode === 0 ? undefined : status };
}

/** As a shell gives it: 128 plus the number of a signal. */
export function exitCodeOf({ exited, exitCode, status }: End): number {
  if (exited) return exitCode;
  const name = status.replace("signal: ", "");
  return 128 + (SIGNAL_NAMES.indexOf(name) + 1 || Number(name.replace("signal ", "")) || 0);
}
