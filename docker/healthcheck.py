"""The image's health check: exits with 1 unless the service in this container is healthy."""

import os
import sys
from http.client import HTTPConnection, HTTPException

if __name__ == "__main__":
    # Not urllib, which would go through a proxy that the environment names.
    connection = HTTPConnection("127.0.0.1", int(os.environ["DEMUR_PORT"]), timeout=4)
    try:
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        sys.exit(f"/healthz does not answer: {error}")
    sys.exit(0 if status == 200 else f"/healthz answers {status}.")
