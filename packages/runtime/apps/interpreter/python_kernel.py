"""The zygote, whose standard input is a socket to the server, and the kernels that it forks."""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import threading
import traceback

import python_random
from python_shell import make_shell

REQUEST_BYTES_MAX = 1 << 16


class Control:
    """The kernel's end of the socket that kernels.py describes."""

    def __init__(self, fd):
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._is_sending = False
        self._has_interrupt = False
        self.is_in_cell = False

    def requests(self):
        return map(json.loads, self._socket.makefile("rb"))

    def is_kernel(self):
        """False in a child that the code forked."""
        return os.getpid() == self._pid

    def on_interrupt(self, *_):
        # Half a line would garble the next one.
        self._has_interrupt = self._is_sending
        if self.is_in_cell and not self._is_sending:
            raise KeyboardInterrupt

    def send(self, line):
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if not self.is_kernel():
            return
        is_main = threading.current_thread() is threading.main_thread()
        with self._lock:
            self._is_sending = is_main
            try:
                self._socket.sendall(line.encode() + b"\n")
            finally:
                self._is_sending = False
        if is_main and self._has_interrupt:
            self.on_interrupt()


@contextlib.contextmanager
def temporary_variables(variables):
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def serve(shell, control):
    shell.send_event = control.send
    for request in control.requests():
        os.environ.update(request["lasting"])
        if request["reseed"]:
            python_random.reseed()
        # Again for each cell, since libraries install handlers of their own and leave them.
        signal.signal(signal.SIGINT, control.on_interrupt)
        with temporary_variables(request["variables"]):
            try:
                control.is_in_cell = True
                control.send(f"start {shell.execution_count}")
                shell.run_cell(request["code"], store_history=True)
                control.is_in_cell = False
            except KeyboardInterrupt:
                control.is_in_cell = False
        control.send("done 0")
        if not control.is_kernel():
            return


def become_kernel(shell, cwd, control, stdout, stderr):
    for target, fd in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(fd, target)
        os.close(fd)
    # When memory runs out, the server must outlive the code that took it.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("200")
    os.chdir(cwd)
    serve(shell, Control(control))


def fork_kernel(shell, server, cwd, fds):
    has_group, child_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            for fd in (has_group, child_end):
                os.close(fd)
            server.detach()
            become_kernel(shell, cwd, *fds)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    for fd in (child_end, *fds):
        os.close(fd)
    # The server signals the kernel's group, which must exist by then.
    os.read(has_group, 1)
    os.close(has_group)
    return pid


def main():
    server = socket.socket(fileno=0)
    # Code imports from its working directory, and not from here.
    sys.path[0] = ""
    sys.argv = [""]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    os.chdir("/")
    shell = make_shell()
    python_random.notice_seeding()
    # A collection would touch every object, and so copy the pages that kernels and sandboxes share.
    gc.collect()
    gc.freeze()
    while True:
        message, fds, _, _ = socket.recv_fds(server, REQUEST_BYTES_MAX, 3)
        if not message:
            return
        request = json.loads(message)
        if "fork" in request:
            answer = fork_kernel(shell, server, request["fork"], fds)
        else:
            answer = os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1])
        server.send(json.dumps(answer).encode())


if __name__ == "__main__":
    main()
