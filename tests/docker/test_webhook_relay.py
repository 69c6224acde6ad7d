import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

from docker.webhook_relay import Relay

ALERT = b'{"status": "firing"}'


@contextmanager
def listening(handler):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def relay_through(webhook, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with listening(partial(Relay, webhook)) as relay:
        return httpx2.post(f"http://{relay}/", content=ALERT, trust_env=False)


@pytest.mark.parametrize("status", [200, 302, 403, 503])
def test_the_webhook_gets_the_alert_and_grafana_only_its_status(status, monkeypatch):
    received = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((self.path, self.headers["authorization"], body))
            self.send_response(status, self.path)
            self.send_header("location", self.path)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with listening(Webhook) as address:
        reply = relay_through(f"http://me:p%40ss@{address}/s3cret?to=us", monkeypatch)
    assert received == [("/s3cret?to=us", "Basic bWU6cEBzcw==", ALERT)]
    assert reply.status_code == status
    assert "s3cret" not in f"{reply.reason_phrase} {reply.headers} {reply.text}"


def test_a_webhook_that_hangs_up_is_a_failure_that_grafana_retries(monkeypatch, capsys):
    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            pass

    with listening(Webhook) as address:
        assert relay_through(f"http://{address}/s3cret", monkeypatch).status_code == 502
    assert "s3cret" not in capsys.readouterr().err
