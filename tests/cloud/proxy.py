"""A loopback proxy that counts requests, and delays or spoils those that it is told to."""

import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    sent: int
    received: int = 0
    fault: object = None

    @property
    def kind(self):
        if "list-type" in self.path:
            return "LIST"
        if self.method == "POST" and "?delete" in self.path:
            return "DELETE"
        return "CREATE" if self.method == "PUT" and "if-none-match" in self.headers else self.method


class Proxy(ThreadingHTTPServer):
    """`spoil(request)` gives None to pass a request on, or one of these faults:

    (status, code)  answer with this S3 error
    "drop"          close the connection without passing the request on
    "stall"         say nothing until the client gives up
    "cut"           pass it on, and close the connection halfway through the answer
    "lie"           pass it on, and answer 500
    "mute"          pass it on, and say nothing until the client gives up
    "overwrite"     pass it on, and report success even if its condition failed

    `translate(request)` gives the headers that it is passed on with.
    """

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay = urlsplit(upstream).netloc, delay
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.spoil = lambda request: None
        self.translate = lambda request: request.headers
        self.requests = []
        self.lock = threading.Condition()
        self.busy = 0

    def settle(self):
        """Wait for the requests under way, which a killed client may have left."""
        with self.lock:
            assert self.lock.wait_for(lambda: not self.busy, timeout=60)

    def take(self):
        """The requests since the last call."""
        with self.lock:
            requests, self.requests = self.requests, []
        return requests


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.buffer = memoryview(bytearray(256 << 10))
        with closing(HTTPConnection(self.server.upstream)) as self.upstream, suppress(OSError):
            super().handle()

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        headers = {k.lower(): v for k, v in self.headers.items() if k.lower() != "expect"}
        request = Request(self.command, self.path, headers, size)
        with self.server.lock:
            self.server.requests.append(request)
            request.fault = fault = self.server.spoil(request) if len(body) == size else "drop"
        time.sleep(self.server.delay)
        if isinstance(fault, tuple):
            return self.refuse(*fault)
        if fault in ("drop", "stall"):
            return self.hang_up(wait=fault == "stall")
        self.upstream.request(self.command, self.path, body or None, self.server.translate(request))
        with self.upstream.getresponse() as answer:
            if fault == "overwrite" and answer.status == 412:
                answer.status, answer.headers["ETag"] = 200, '"overwritten"'
            if fault in ("lie", "mute", "cut") or answer.length is None:
                whole = answer.read()
                if fault == "lie":
                    return self.refuse(500, "InternalError")
                if fault == "mute" or (fault == "cut" and not whole):
                    return self.hang_up(wait=fault == "mute")
                request.received = len(whole)
                self.begin(answer, len(whole))
                self.wfile.write(whole[: len(whole) // 2] if fault == "cut" else whole)
                return self.hang_up(wait=False) if fault == "cut" else None
            request.received = answer.length
            self.begin(answer, answer.getheader("Content-Length", 0))
            while count := answer.readinto(self.buffer):
                self.wfile.write(self.buffer[:count])
        return None

    def counted(self):
        with self.server.lock:
            self.server.busy += 1
        try:
            self.relay()
        finally:
            with self.server.lock:
                self.server.busy -= 1
                self.server.lock.notify_all()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = counted

    def begin(self, answer, length):
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()

    def refuse(self, status, code):
        # S3 quotes the request, tokens and all, when it refuses a signature.
        body = f"<Error><Code>{code}</Code><Request>{self.headers}</Request></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def hang_up(self, wait):
        if wait:
            self.connection.recv(1)
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *args):
        pass


@contextmanager
def proxy_to(upstream, delay=0.0):
    with Proxy(upstream, delay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
