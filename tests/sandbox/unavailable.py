"""Responds to every HTTP request with status 503, and prints one line per request.

Usage: unavailable.py PORT [CERTIFICATE KEY]
"""

import ssl
import sys
from socketserver import StreamRequestHandler, ThreadingTCPServer


class UnavailableHandler(StreamRequestHandler):
    def handle(self) -> None:
        while self.rfile.readline().strip():
            pass
        self.wfile.write(
            b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        )
        print("503", flush=True)


if __name__ == "__main__":
    ThreadingTCPServer.allow_reuse_address = True
    server = ThreadingTCPServer(("", int(sys.argv[1])), UnavailableHandler)
    if sys.argv[2:]:
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls_context.load_cert_chain(sys.argv[2], sys.argv[3])
        server.socket = tls_context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    server.serve_forever()
