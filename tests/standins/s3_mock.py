"""A minimal S3 service on loopback that speaks TLS and keeps every request.

It is a proxy too, but never passes anything on: it answers in the place of whichever host is named.
"""

import contextlib
import http.server
import re
import socket
import ssl
import subprocess
import threading
from dataclasses import dataclass
from email.message import Message

from .s3 import BUCKET, HOST

REGIONS = ("us-east-1", "eu-west-1", "ap-south-1")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Message

    @property
    def signed(self):
        """The access key and the region of its signature."""
        return re.search(r"Credential=([^/]+)/\d+/([^/]+)/", self.headers["Authorization"]).groups()

    @property
    def has_checksum(self):
        return any(re.search("(?i)checksum|trailer", name) for name in self.headers)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        begins_tls = self.request.recv(1, socket.MSG_PEEK) == b"\x16"
        if begins_tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def log_message(self, *arguments):
        pass

    def _answer(self, status, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": "0", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _skip_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            return
        while size := int(self.rfile.readline(), 16):
            self.rfile.read(size + 2)
        self.rfile.readline()

    def do_CONNECT(self):
        self.server.tunnels.append(Request(self.command, self.path, self.headers))
        self._answer(200)
        self.setup()
        self.close_connection = False

    def do_PUT(self):
        request = Request(self.command, self.path, self.headers)
        self.server.requests.append(request)
        self._skip_body()
        region = self.server.region
        if region and request.signed[1] != region:
            self._answer(301, x_amz_bucket_region=region)
        else:
            self._answer(200, ETag='"0"')

    do_HEAD = do_POST = do_PUT


class MockS3(http.server.ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__((HOST, 0), _Handler)
        self.address = f"{HOST}:{self.server_port}"
        self.certificate, key = directory / "certificate.pem", directory / "key.pem"
        hosts = [f"IP:{HOST}", *(f"DNS:{BUCKET}.s3.{each}.amazonaws.com" for each in REGIONS)]
        command = [
            *("openssl", "req", "-x509", "-nodes", "-subj", "/CN=mock"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-addext", f"subjectAltName={','.join(hosts)}"),
            *("-keyout", key, "-out", self.certificate),
        ]
        subprocess.run(command, check=True, capture_output=True)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(self.certificate, key)
        self.reset()

    def reset(self):
        self.requests, self.tunnels = [], []
        #: With a region, a request that is signed for another is redirected, as by AWS.
        self.region = None

    def handle_error(self, request, client_address):
        """A client that refuses the certificate just hangs up."""


@contextlib.contextmanager
def mock_s3(directory):
    with MockS3(directory) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()
