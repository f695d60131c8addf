"""One request to run code, and the stream of JSON lines that answers it."""

import json
import threading
import time

HEAD = (
    b"HTTP/1.1 200 OK\r\n"
    b"Content-Type: application/x-ndjson\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
)


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Cell:
    def __init__(self, code, variables, client):
        self.code = code
        self.variables = variables
        self.client = client
        self.is_abandoned = False
        self.finished = threading.Event()

    def accept(self):
        """The SDKs' short timeout runs until the headers arrive, so these go out before the cell's turn."""
        self._write(HEAD)

    def send_line(self, line):
        self._write(b"%x\r\n%s\n\r\n" % (len(line) + 1, line))

    def send(self, kind, **fields):
        self.send_line(json.dumps({"type": kind, **fields}).encode())

    def send_output(self, stream, text):
        self.send(stream, text=text, timestamp=time.time_ns())

    def send_error(self, name, value):
        self.send("error", name=name, value=value, traceback="")

    def finish(self):
        self._write(b"0\r\n\r\n")
        self.finished.set()

    def _write(self, data):
        """Blocks while the client is behind, which holds back the code that prints."""
        if self.is_abandoned:
            return
        try:
            self.client.sendall(data)
        except OSError:
            self.is_abandoned = True
