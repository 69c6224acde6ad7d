"""Passes Grafana's alerts on to DEMUR_ALERT_WEBHOOK: python webhook_relay.py HOST PORT

Grafana shows its viewers a contact point's URL and its last error, so neither may hold the real
URL. It gets back a status and nothing else, and tries again after a failure.
"""

import os
import sys
from base64 import b64encode
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

_TIMEOUT = 20  # Seconds. Grafana itself waits for 30.


class Relay(BaseHTTPRequestHandler):
    def __init__(self, webhook: str, *arguments: Any) -> None:
        self._webhook = webhook
        super().__init__(*arguments)

    def do_POST(self) -> None:
        alerts = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            status = deliver(alerts, self._webhook)
        except (OSError, HTTPException) as error:
            self.log_error("The webhook does not answer: %s", getattr(error, "reason", type(error)))
            status = HTTPStatus.BAD_GATEWAY
        self.send_response(status)
        self.end_headers()


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow one with a GET, and the alert would be lost with a status of 200."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def deliver(alerts: bytes, webhook: str) -> int:
    """The webhook's status. A name and a password in its URL are sent as Basic authentication."""
    url = urlsplit(webhook)
    credentials, _, host = url.netloc.rpartition("@")
    headers = {"content-type": "application/json", "user-agent": "Grafana"}
    if credentials:
        headers["authorization"] = f"Basic {b64encode(unquote_to_bytes(credentials)).decode()}"
    request = Request(url._replace(netloc=host).geturl(), alerts, headers)
    try:
        response = build_opener(_NoRedirects).open(request, timeout=_TIMEOUT)
    except HTTPError as refusal:
        response = refusal
    with response:
        return int(response.status)


if __name__ == "__main__":
    webhook = os.environ["DEMUR_ALERT_WEBHOOK"]
    if urlsplit(webhook).scheme not in ("http", "https"):
        sys.exit("DEMUR_ALERT_WEBHOOK must start with http:// or https://.")
    ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), partial(Relay, webhook)).serve_forever()
