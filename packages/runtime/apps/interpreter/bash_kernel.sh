# Makes an interactive bash a kernel, as kernels.py describes one. Its standard input is the control socket.
exec {__varve_control}>&0 2>&"$VARVE_STDERR" {VARVE_STDERR}>&-
set +o history +o histexpand +o monitor
unset HISTFILE MAILCHECK VARVE_STDERR
__varve_count=0

__varve_start() {
  builtin trap - INT
  builtin echo "start $((++__varve_count))" >&"$__varve_control"
}

__varve_done() {
  # A late interrupt would discard the next request.
  builtin trap '' INT
  PS0='' PS1='' PS2=''
  builtin echo "done $1" >&"$__varve_control"
}

# Not the first element, which is the one that scripts assign to. The redirection hides it from `set -x`.
PROMPT_COMMAND[1]='{ __varve_done $?; } 2>/dev/null'
