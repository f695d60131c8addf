"""The HTTP interface that E2B's code interpreter SDKs call."""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cells import Cell, Refusal
from contexts import Contexts

ADDRESS = ("127.0.0.1", 49999)
BODY_BYTES_MAX = 32 << 20
# How long a client may leave a request unfinished, or its output unread.
CLIENT_SECONDS_MAX = 300


def text_field(body, name):
    value = body.get(name)
    if value is not None and not isinstance(value, str):
        raise Refusal(400, f"{name} must be a string.")
    return value


def variables_of(body):
    variables = body.get("env_vars") or {}
    if not isinstance(variables, dict):
        raise Refusal(400, "env_vars must map names to strings.")
    for name, value in variables.items():
        if not re.fullmatch(r"[^=\0\ud800-\udfff]+", name):
            raise Refusal(400, f"{name!a} cannot name an environment variable.")
        if not isinstance(value, str) or re.search(r"[\0\ud800-\udfff]", value):
            raise Refusal(400, f"The value of {name!a} must be text without NUL.")
    return variables


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = CLIENT_SECONDS_MAX

    def serve(self):
        try:
            self.route(self.read_body())
        except Refusal as refusal:
            self.answer(refusal.status, str(refusal).encode(errors="backslashreplace"), "text/plain; charset=utf-8")
        except ConnectionError:
            self.close_connection = True

    do_GET = do_POST = do_DELETE = serve

    def route(self, body):
        contexts = self.server.contexts
        match self.command, *self.path.partition("?")[0].strip("/").split("/"):
            case "GET", "health":
                result = "OK"
            case "POST", "execute":
                return self.execute(body)
            case "GET", "contexts":
                result = [context.describe() for context in contexts.all()]
            case "POST", "contexts":
                result = contexts.create(text_field(body, "language"), text_field(body, "cwd")).describe()
            case "POST", "contexts", context_id, "restart":
                result = contexts.get(context_id).restart()
            case "DELETE", "contexts", context_id:
                result = contexts.remove(context_id)
            case _:
                raise Refusal(404, f"The code interpreter has no {self.command} {self.path}.")
        self.answer(200, json.dumps(result).encode(), "application/json")

    def execute(self, body):
        code, context_id, language = (text_field(body, name) for name in ("code", "context_id", "language"))
        if code is None:
            raise Refusal(400, "code is missing.")
        if context_id and language:
            raise Refusal(400, "Give context_id or language, not both.")
        cell = Cell(code, variables_of(body), self.connection)
        contexts = self.server.contexts
        context = contexts.get(context_id) if context_id else contexts.default(language)
        self.close_connection = True
        context.submit(cell)
        cell.finished.wait()

    def read_body(self):
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not re.fullmatch("[0-9]{1,18}", length):
            raise Refusal(411, "A request needs a Content-Length.")
        if int(length) > BODY_BYTES_MAX:
            raise Refusal(413, f"A request may have {BODY_BYTES_MAX >> 20} MiB. Upload large data as a file.")
        try:
            body = json.loads(self.rfile.read(int(length)) or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(400, "The body must be a JSON object.")
        return body

    def answer(self, status, body, content_type):
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        # An open port then means that the default context is ready.
        self.contexts = Contexts()
        self.contexts.default("python")
        super().__init__(ADDRESS, Handler)


if __name__ == "__main__":
    Server().serve_forever(poll_interval=None)
