"""Serves on the guest's loopback: port 8000 over IPv4, port 8006 over IPv6, and port 8443 with TLS."""

import base64
import hashlib
import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def describe(self):
        description = {
            "method": self.command,
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "md5": hashlib.md5(self.read_body()).hexdigest(),
            "host": socket.gethostname(),
        }
        body = json.dumps(description).encode()
        self.send_response(201)
        for name, value in [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def events(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n")
        self.rfile.read()
        open("/tmp/client-left", "w").close()

    def websocket(self):
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        head = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n"
        self.wfile.write(head % base64.b64encode(digest) + b"\x81\x05hello")
        length, mask = self.rfile.read(2)[1] & 0x7F, self.rfile.read(4)
        text = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(length)))
        self.wfile.write(bytes([0x81, length]) + text.upper())

    def do_GET(self):
        raw = {"/garbage": b"no HTTP here\r\n\r\n", "/silence": b"", "/cut": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"}
        special = {"/events": self.events, "/websocket": self.websocket}
        self.close_connection = self.path in [*raw, *special, "/last"]
        if self.path in raw:
            self.wfile.write(raw[self.path])
        else:
            special.get(self.path, self.describe)()

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class ServerOnIpv6(ThreadingHTTPServer):
    address_family = socket.AF_INET6


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem")
encrypted = ThreadingHTTPServer(("127.0.0.1", 8443), Handler)
encrypted.socket = context.wrap_socket(encrypted.socket, server_side=True)
threading.Thread(target=encrypted.serve_forever).start()
threading.Thread(target=ServerOnIpv6(("::1", 8006), Handler).serve_forever).start()
ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
