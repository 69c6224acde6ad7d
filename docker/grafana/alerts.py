"""Turns the Prometheus alerts into Grafana alert rules."""

from docker.grafana.panels import DATA_SOURCE, Json

PANELS = {
    "DemurPromiseViolated": "Broken promises",
    "DemurAuditStopped": "Audit stopped",
    "DemurAuditUnlabelled": "Since the last label",
    "DemurOodRate": "OOD rate",
    "DemurSourceOodRate": "OOD rate by source",
    "DemurDrift": "Drift",
    "DemurDeferralRate": "Deferral rate",
    "DemurLatency": "Latency",
    "DemurErrors": "Errors",
    "DemurDown": "Replicas up",
}


def alert_rules(alerts: list[Json], dashboard: Json) -> Json:
    rules = [_rule(alert, dashboard) for alert in alerts]
    group = {"orgId": 1, "name": "Demur", "folder": "Demur", "interval": "20s", "rules": rules}
    return {"apiVersion": 1, "groups": [group]}


def _rule(alert: Json, dashboard: Json) -> Json:
    name = alert["alert"]
    if not alert["expr"].endswith(":excess > 0"):
        raise ValueError(f"{name} must be `…:excess > 0`; put its expression in recording.yml.")
    excess = {"expr": alert["expr"].removesuffix(" > 0"), "instant": True, "range": False}
    above_zero = {
        "type": "threshold",
        "expression": "A",
        "conditions": [{"evaluator": {"type": "gt", "params": [0]}}],
    }
    # An idle service has no data, and a Prometheus that fails should page once, not for each rule.
    without_data = "Alerting" if name == "DemurDown" else "OK"
    panel = next(each["id"] for each in dashboard["panels"] if each["title"] == PANELS[name])
    # The links in Grafana's pages and notifications are made from these, and not from the fields.
    link = {"__dashboardUid__": dashboard["uid"], "__panelId__": str(panel)}
    return {
        "uid": name,
        "title": name,
        "condition": "B",
        "data": [
            _step("A", DATA_SOURCE, excess),
            _step("B", {"type": "__expr__", "uid": "__expr__"}, above_zero),
        ],
        "for": alert["for"],
        "noDataState": without_data,
        "execErrState": without_data,
        "dashboardUid": dashboard["uid"],
        "panelId": panel,
        "labels": alert["labels"],
        "annotations": alert["annotations"] | link,
    }


def _step(ref: str, source: Json, model: Json) -> Json:
    return {
        "refId": ref,
        "datasourceUid": source["uid"],
        "relativeTimeRange": {"from": 300, "to": 0},
        "model": {"refId": ref, "datasource": source, **model},
    }
