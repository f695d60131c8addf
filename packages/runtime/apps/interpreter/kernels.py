"""Runs cells on one kernel process, in order, and passes on what they print.

A kernel's standard output and error are pipes, so subprocesses and C libraries are heard too. On its control socket it
reads one request a line, in its own language, and writes lines of three kinds:

    start COUNT   the cell is running, and may be interrupted
    {...}         an event for the client
    done STATUS   the cell has ended
"""

import codecs
import collections
import contextlib
import fcntl
import os
import select
import signal
import socket
import threading
import time

from cells import Refusal

WAITING_CELLS_MAX = 256
PIPE_BYTES = 256 << 10
EVENT_BYTES_MAX = 64 << 20
# A loop that prints gets this long to fill the pipe, rather than a message for each line.
GATHER_MS = 10
INTERRUPT_EVERY_SECONDS = 5
INTERRUPTS_MAX = 6


class Output:
    def __init__(self, name):
        self.name = name
        self.fd, self.kernel_fd = os.pipe()
        os.set_blocking(self.fd, False)
        fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, is_last):
        try:
            data = os.read(self.fd, PIPE_BYTES)
        except BlockingIOError:
            data = b""
        return self._decoder.decode(data, is_last)

    def close(self):
        os.close(self.fd)
        # Kept open until now, so that code which closes its own end does not make this one ready for ever.
        os.close(self.kernel_fd)


def describe_exit(status):
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status is None:
        return "ended"
    return f"ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


class Kernel:
    """One thread does everything but `submit` and `stop`."""

    def __init__(self, language, cwd, environment, notice):
        self.unreported_end = None
        self._language = language
        self._environment = environment
        self._notice = notice
        self._lock = threading.Lock()
        self._waiting = collections.deque()
        self._is_over = False
        self._stop_reason = None
        self._cell = None
        self._has_started = False
        self._interrupts = 0
        self._next_interrupt = 0
        self._variables = {}
        self._hostname = None
        self._received = bytearray()
        with contextlib.ExitStack() as resources:
            self._outputs = [resources.enter_context(contextlib.closing(Output(name))) for name in ("stdout", "stderr")]
            self._control, theirs = socket.socketpair()
            resources.enter_context(self._control)
            with theirs:
                self._process = language.start(cwd, theirs.fileno(), *(output.kernel_fd for output in self._outputs))
            self._exit = os.pidfd_open(self._process.pid)
            resources.callback(os.close, self._exit)
            self._wake = os.eventfd(0, os.EFD_CLOEXEC)
            resources.callback(os.close, self._wake)
            self._resources = resources.pop_all()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, cell):
        """False if the kernel has ended."""
        with self._lock:
            if self._is_over:
                return False
            if len(self._waiting) >= WAITING_CELLS_MAX:
                raise Refusal(429, f"{WAITING_CELLS_MAX} calls are waiting for this context. Try again later.")
            cell.accept()
            self._waiting.append(cell)
            os.eventfd_write(self._wake, 1)
            return True

    def stop(self, reason):
        with self._lock:
            if not self._is_over:
                self._is_over = True
                self._stop_reason = reason
                self._signal(signal.SIGKILL)

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _serve(self):
        try:
            while self._turn():
                pass
        finally:
            self._end()

    def _turn(self):
        while not self._cell and self._waiting and not self._is_over:
            self._begin(self._waiting.popleft())
        self._interrupt_if_due()
        cell, control = self._cell, self._control.fileno()
        poller = select.poll()
        for fd in (control, self._exit, self._wake, *(output.fd for output in self._outputs)):
            poller.register(fd, select.POLLIN)
        # An SDK's timeout only closes the connection.
        if cell and not cell.is_abandoned:
            poller.register(cell.client, select.POLLRDHUP)
        ready = dict(poller.poll(1000 if cell and cell.is_abandoned else None))

        if self._wake in ready:
            os.eventfd_read(self._wake)
        if cell and cell.client.fileno() in ready:
            cell.is_abandoned = True
        if control in ready:
            return self._receive()
        if 0 < self._pass_output() < PIPE_BYTES // 4:
            poller = select.poll()
            poller.register(control, select.POLLIN)
            poller.poll(GATHER_MS)
        return self._exit not in ready

    def _begin(self, cell):
        poller = select.poll()
        poller.register(cell.client, select.POLLRDHUP)
        if cell.is_abandoned or poller.poll(0):
            cell.finish()
            return
        self._cell, self._has_started, self._interrupts, self._next_interrupt = cell, False, 0, 0
        if self._notice:
            cell.send_output("stderr", f"{self._notice}\n")
            self._notice = None
        # Only what differs, so that the code's own changes last through a fork.
        variables, hostname = self._environment.read(), os.uname().nodename
        changed = {name: value for name, value in variables.items() if self._variables.get(name) != value}
        request = self._language.request(cell, changed, is_new_sandbox=hostname != self._hostname)
        self._variables, self._hostname = variables, hostname
        # A kernel that has died is noticed by the next poll.
        with contextlib.suppress(OSError):
            self._control.sendall(request)

    def _interrupt_if_due(self):
        if not (self._cell and self._cell.is_abandoned and self._has_started):
            return
        if time.monotonic() < self._next_interrupt:
            return
        self._next_interrupt = time.monotonic() + INTERRUPT_EVERY_SECONDS
        self._interrupts += 1
        self._signal(signal.SIGINT if self._interrupts <= INTERRUPTS_MAX else signal.SIGKILL)

    def _pass_output(self, is_last=False):
        """What is printed between cells is dropped, so that a background job never blocks."""
        total = 0
        for output in self._outputs:
            text = output.read(is_last)
            total += len(text)
            if text and self._cell and not self._cell.is_abandoned:
                self._cell.send_output(output.name, text)
        return total

    def _receive(self):
        try:
            data = self._control.recv(PIPE_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            # Its exit follows at once, unless the code closed the socket.
            poller = select.poll()
            poller.register(self._exit, select.POLLIN)
            poller.poll(1000)
            return False
        self._received += data
        if b"\n" in data:
            *lines, self._received = self._received.split(b"\n")
            for line in lines:
                self._handle(line)
        return len(self._received) <= EVENT_BYTES_MAX

    def _handle(self, line):
        cell = self._cell
        if cell and line.startswith(b"start "):
            self._has_started = True
            cell.send("number_of_executions", execution_count=int(line[6:]))
        elif cell and self._has_started and line.startswith(b"{"):
            self._pass_output()
            cell.send_line(line)
        elif cell and self._has_started and line.startswith(b"done "):
            self._pass_output(is_last=True)
            if status := int(line[5:]):
                cell.send_error("ExitStatus", str(status))
            self._cell = None
            cell.finish()

    def _end(self):
        with self._lock:
            self._is_over = True
            self._signal(signal.SIGKILL)
            how = describe_exit(self._process.wait())
            if self._interrupts > INTERRUPTS_MAX:
                how = "was killed, because it ignored the interrupts that followed a timeout"
            reason = self._stop_reason or f"The context's kernel {how}. Its variables are gone."
            if not self._stop_reason and (not self._cell or self._cell.is_abandoned):
                self.unreported_end = reason
        self._pass_output(is_last=True)
        for cell in filter(None, (self._cell, *self._waiting)):
            cell.send_error("DeadKernelError", reason)
            cell.finish()
        self._resources.close()
