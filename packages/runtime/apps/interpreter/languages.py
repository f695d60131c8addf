"""How each language's kernel is started, and how it is asked to run a cell."""

import json
import os
import re
import site
import socket
import subprocess
import sys
import threading

from cells import Refusal

HERE = os.path.dirname(os.path.abspath(__file__))
SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def installed_packages_version():
    return [os.stat(path).st_mtime_ns for path in site.getsitepackages() if os.path.isdir(path)]


class Zygote:
    """A process that has imported IPython, pandas and matplotlib, and forks kernels. It ends with its last kernel."""

    def __init__(self):
        self._lock = threading.Lock()
        self._packages = installed_packages_version()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            program = [sys.executable, os.path.join(HERE, "python_kernel.py")]
            self._process = subprocess.Popen(program, stdin=theirs, start_new_session=True)

    def is_current(self):
        """After `pip install`, a restarted context must import the new versions."""
        return self._process.poll() is None and self._packages == installed_packages_version()

    def ask(self, request, fds=()):
        with self._lock:
            socket.send_fds(self._socket, [json.dumps(request).encode()], fds)
            answer = self._socket.recv(4096)
        if not answer:
            raise OSError("Python ended while it imported IPython")
        return json.loads(answer)


class ForkedProcess:
    def __init__(self, zygote, cwd, fds):
        self._zygote = zygote
        self.pid = zygote.ask({"fork": cwd}, fds)

    def wait(self):
        try:
            return self._zygote.ask({"wait": self.pid})
        except OSError:
            return None


class Python:
    name = "python"

    def __init__(self):
        self._lock = threading.Lock()
        self._zygote = None

    def start(self, cwd, *fds):
        with self._lock:
            if not (self._zygote and self._zygote.is_current()):
                self._zygote = Zygote()
            return ForkedProcess(self._zygote, cwd, fds)

    def check(self, cell):
        """Python reports what is wrong with its code as an error of the cell."""

    def request(self, cell, lasting, is_new_sandbox):
        fields = {"code": cell.code, "variables": cell.variables, "lasting": lasting, "reseed": is_new_sandbox}
        return json.dumps(fields).encode() + b"\n"


def quoted(text):
    """One line, whatever the text holds."""
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"


class Bash:
    name = "bash"

    def start(self, cwd, control, stdout, stderr):
        # Only an interactive shell gives up a whole command line on SIGINT, and lives on. It first complains that it
        # has no terminal, so it gets its real standard error afterwards.
        return subprocess.Popen(
            ["/bin/bash", "--noediting", "--rcfile", os.path.join(HERE, "bash_kernel.sh"), "-i"],
            cwd=cwd,
            env={**os.environ, "VARVE_STDERR": str(stderr)},
            stdin=control,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
            pass_fds=[stderr],
            start_new_session=True,
        )

    def check(self, cell):
        if re.search(r"[\0\ud800-\udfff]", cell.code):
            raise Refusal(400, "Code for bash must be text without NUL.")
        for name in cell.variables:
            if not SHELL_NAME.fullmatch(name):
                raise Refusal(400, f"{name!r} cannot name a variable in bash.")

    def request(self, cell, lasting, is_new_sandbox):
        def assignments(variables):
            return [f"{name}={quoted(value)}" for name, value in variables.items() if SHELL_NAME.fullmatch(name)]

        commands = [
            "{ __varve_start; } 2>/dev/null",
            *(f"builtin export {assignment}" for assignment in assignments(lasting)),
            *(["RANDOM=$SRANDOM"] if is_new_sandbox else []),
            " ".join([*assignments(cell.variables), "\\eval", "--", quoted(cell.code), "</dev/null"]),
        ]
        return "; ".join(commands).encode() + b"\n"
