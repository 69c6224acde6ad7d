"""Writes Grafana's dashboard and alert rules: python -m docker.grafana.build"""

import json
from pathlib import Path

import yaml

from docker.grafana.alerts import alert_rules
from docker.grafana.dashboard import dashboard

HERE = Path(__file__).parent


def files() -> dict[Path, str]:
    (group,) = yaml.safe_load((HERE.parent / "prometheus" / "alerts.yml").read_bytes())["groups"]
    documents = {
        HERE / "dashboard.json": dashboard(),
        HERE / "alerting" / "rules.json": alert_rules(group["rules"], dashboard()),
    }
    return {path: f"{json.dumps(document, indent=2)}\n" for path, document in documents.items()}


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content)
