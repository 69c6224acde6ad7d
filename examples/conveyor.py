"""Plays a line and its reviewer: sends each image, then gives its folder's name as its label.

The service must capture with `--audit-rate 1`. DEMUR_REVIEW_KEY holds its review key.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen


def post(url: str, body: bytes, headers: dict[str, str]) -> Any:
    with urlopen(Request(url, body, headers)) as reply:
        return json.load(reply)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder for each class, with numbered images")
    parser.add_argument("url", help="the service, such as http://127.0.0.1:8000")
    flags = parser.parse_args()
    reviewer = {
        "Authorization": f"Bearer {os.environ['DEMUR_REVIEW_KEY']}",
        "Content-Type": "application/json",
    }
    paths = sorted(flags.folder.glob("*/*.png"), key=lambda path: int(path.stem))
    deferred = 0
    for path in paths:
        answer = post(f"{flags.url}/predict?part=B-{path.stem}", path.read_bytes(), {})
        verdict = {"capture_id": answer["capture_id"], "label": path.parent.name}
        post(f"{flags.url}/feedback", json.dumps(verdict).encode(), reviewer)
        deferred += answer["defer"]
    print(f"Sent and labelled {len(paths)} images, of which {deferred} were deferred.")


if __name__ == "__main__":
    main()
