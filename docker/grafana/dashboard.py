"""What the dashboard shows."""

from docker.grafana.panels import DATA_SOURCE, Json, alarm, graph, lay_out, stat

JOB = 'job="$job"'
MODEL = f'{JOB}, model_name="$model"'  # Empty under `--model`.
_OF_THE_SERVICE = ("requests", "request_duration", "stage", "batch_size", "shed")
WINDOWS = "The short window is 10 minutes. The long one, 6 hours, shows while traffic is slow."


def rate(metric: str, by: str = "job", only: str = "", scope: str = MODEL) -> str:
    scope = JOB if metric.startswith(_OF_THE_SERVICE) else scope
    selector = f"{scope}, {only}" if only else scope
    return f"sum by ({by}) (rate(demur_{metric}{{{selector}}}[$__rate_interval]))"


def mean(histogram: str, by: str = "job") -> str:
    return f"{rate(f'{histogram}_sum', by)} / {rate(f'{histogram}_count', by)}"


def quantile(share: float, histogram: str, by: str = "job", only: str = "") -> str:
    return f"histogram_quantile({share}, {rate(f'{histogram}_bucket', f'{by}, le', only)})"


def events(metric: str) -> str:
    return f"round(increase(demur_{metric}{{{JOB}}}[5m]))"


def series(name: str) -> str:
    return f"{name}{{{MODEL}}}"


FIRING = f'ALERTS{{{JOB}, alertname=~"Demur.*", alertstate="firing"}}'
FOREIGN = f"({series('job:demur_ood:excess')} > 0)"
CONFIDENCE = series("job:demur_confidence:mean")
PREDICTIONS = 'route=~"/predict.*|.*/infer"'

OVERVIEW = [
    alarm(
        "Alerts",
        "The alerts that are firing. docs/monitoring.md says what to do about each.",
        {
            "{{alertname}} {{model_name}}": f"max by (alertname, model_name) ({FIRING}) or on () "
            'label_replace(vector(0), "alertname", "None firing", "", "")'
        },
    ),
    stat(
        "Model and device",
        "The name ends in a hash of the graph and the thresholds in force.",
        "none",
        {"{{model}} on {{device}}": f"count by (model, device) ({series('demur_model_info')})"},
        show="name",
    ),
    stat(
        "Promises",
        "They hold for traffic like the calibration images, and for no other.",
        "percentunit",
        {
            "{{promise}}{{remark}}": "max by (promise, remark) ("
            f"{series('demur_promised_rate')} and {series('demur_promise_certified')} == 1 "
            f"or ignoring (remark) label_replace({series('demur_promised_rate')}, "
            '"remark", " (not certified)", "", ""))'
        },
    ),
    stat("Replicas up", "Those that Prometheus reaches.", "none", {"up": f"sum(up{{{JOB}}})"}),
]

ALERTED = [
    graph(
        "OOD rate",
        f"Share of images flagged as foreign. The alert fires above the limit. {WINDOWS}",
        "percentunit",
        {
            "flagged ({{window}})": series("job:demur_ood:ratio"),
            "promised": series("job:demur_ood:promised"),
            "limit ({{window}})": series("job:demur_ood:limit"),
        },
    ),
    graph(
        "Deferral rate",
        "Share of images sent to a person, against the promised OOD rate plus the share of "
        f"calibration images, of the same classes, deferred for another reason. {WINDOWS}",
        "percentunit",
        {
            "deferred ({{window}})": series("job:demur_deferrals:ratio"),
            "expected ({{window}})": series("job:demur_deferrals:expected"),
            "limit ({{window}})": series("job:demur_deferrals:limit"),
        },
    ),
    graph(
        "Drift",
        "Distance of each score from the calibration images, from 0 to 1. The limit is the effect "
        f"size plus the noise floor. {WINDOWS}",
        "none",
        {
            "{{score}} ({{window}})": series("job_score:demur_drift:distance"),
            "limit ({{window}})": series("job:demur_drift:limit"),
        },
    ),
]

ANSWERS = [
    graph(
        "Uncertainty",
        "Mean of the answers' entropy and of its two terms, in nats.",
        "none",
        {"{{term}}": mean("uncertainty_nats", "term")},
    ),
    graph(
        "Estimated accuracy",
        "Mean confidence over 10 minutes. It is no estimate while the OOD rate is over its limit.",
        "percentunit",
        {
            "mean confidence": f"{CONFIDENCE} unless {FOREIGN}",
            "unreliable: OOD flags are high": f"{CONFIDENCE} and {FOREIGN}",
        },
    ),
    graph(
        "Reasons for deferring",
        "Share of images with each reason. An image can have several.",
        "percentunit",
        {
            "{{reason}}": f"{rate('deferral_reasons_total', 'reason')} "
            f"/ on () group_left {rate('predictions_total')}"
        },
    ),
]

CLASSES = [
    graph(
        "Class mix",
        "Share of each predicted class. A change here alone raises no alert.",
        "percentunit",
        {
            "{{class}}": f"{rate('predicted_class_total', 'class')} "
            f"/ on () group_left {rate('predicted_class_total')}"
        },
        stacked=True,
    ),
    graph(
        "Class mix against calibration",
        "Each predicted class's share, over its share of the calibration images. 1 is unchanged.",
        "none",
        {
            "{{class}}": f"{rate('predicted_class_total', 'class')} "
            f"/ on () group_left {rate('predicted_class_total')} "
            f"/ (max by (class) ({series('demur_calibration_class_share')}) > 0)"
        },
    ),
]

SOURCES = [
    graph(
        "OOD rate by source",
        f"For requests that give ?source=. Each source has its own alert. {WINDOWS}",
        "percentunit",
        {"{{source}} ({{window}})": series("job_source:demur_ood:ratio")},
    ),
    graph(
        "Deferral rate by source",
        "For requests that give ?source=.",
        "percentunit",
        {
            "{{source}}": f"{rate('source_deferrals_total', 'source')} "
            f"/ {rate('source_predictions_total', 'source')}"
        },
    ),
]

LIVE = [
    graph(
        "Broken promises",
        "1 while labelled audit images refute the promise. It needs --review-key.",
        "none",
        {"{{promise}}": series("job_promise:demur_promise_violated:excess")},
    ),
    graph(
        "Live error",
        "Bounds on the share of accepted answers that are wrong, from labelled audit images. In "
        "an inspection, on the share of good parts that are flagged.",
        "percentunit",
        {
            name: " or ".join(
                f'max(demur_live_{name}{{{MODEL}, promise="{promise}"}})'
                for promise in ("max_error", "ood_rate")
            )
            for name in ("upper", "lower", "limit")
        },
    ),
]

AUDIT = [
    graph(
        "Audit stopped",
        "1 while no new image joins the audit, by cause. A broken promise then goes unseen.",
        "none",
        {"{{cause}}": f"max by (cause) ({series('demur_audit_stopped')})"},
    ),
    graph(
        "Since the last label",
        "While audit images wait for one.",
        "s",
        {"waiting": f"min({series('demur_audit_waiting_seconds')})"},
    ),
    graph(
        "Audit images",
        "Of the model in use. Skipped images count for no promise, and may be the hard ones.",
        "none",
        {"{{state}}": f"max by (state) ({series('demur_audit_images')})"},
    ),
]

LOAD = [
    graph(
        "Traffic",
        "A batch request holds several images.",
        "ops",
        {
            "images {{model_name}}": rate("predictions_total", "model_name", scope=JOB),
            "requests to {{route}}": rate("requests_total", "route", PREDICTIONS),
        },
    ),
    graph(
        "Errors",
        "4xx is the client's mistake, 503 is load that was shed, and 500 is a fault.",
        "reqps",
        {
            "{{status}}": rate("requests_total", "status", 'status=~"[45].."')
            + ' or on () label_replace(vector(0), "status", "none", "", "")'
        },
    ),
    graph(
        "Shedding",
        "Requests, and images of a batch, refused for want of capacity.",
        "ops",
        {"{{reason}}": rate("shed_total", "reason")},
    ),
    graph(
        "Reloads and replaced workers",
        "In the last 5 minutes. After a failed reload the old model keeps serving.",
        "none",
        {
            "reload {{outcome}}": f"sum by (outcome) ({events('reloads_total')})",
            "worker replaced": f"sum({events('worker_restarts_total')})",
        },
    ),
]

LATENCY = [
    graph(
        "Latency",
        "Time to answer a request.",
        "s",
        {
            f"p{percent} {{{{route}}}}": quantile(
                percent / 100, "request_duration_seconds", "route", PREDICTIONS
            )
            for percent in (50, 95, 99)
        },
    ),
    graph(
        "Latency by stage",
        "95th percentile: decode and queue for each image, inference for each batch.",
        "s",
        {"{{stage}}": quantile(0.95, "stage_duration_seconds", "stage")},
    ),
    graph(
        "Batch size",
        "Images that the model takes at once. It grows with load.",
        "none",
        {"mean": mean("batch_size"), "p95": quantile(0.95, "batch_size")},
    ),
]


def dashboard() -> Json:
    job = {
        "name": "job",
        "label": "Job",
        "type": "query",
        "datasource": DATA_SOURCE,
        "query": 'label_values(up{job=~"demur.*"}, job)',
        "current": {"text": "demur", "value": "demur"},
        "refresh": 2,  # With the time range.
    }
    model = {
        **job,
        "name": "model",
        "label": "Model",
        "query": f"label_values(demur_model_info{{{JOB}}}, model_name)",
        "current": {"text": "None", "value": ""},
    }
    sections = {
        "Now": [OVERVIEW],
        "Is the traffic like the calibration images?": [ALERTED, ANSWERS, CLASSES, SOURCES],
        "What do reviewers' labels say?": [LIVE, AUDIT],
        "Is the service coping?": [LOAD, LATENCY],
    }
    return {
        "uid": "demur",
        "title": "Demur",
        "schemaVersion": 41,
        "editable": False,
        "graphTooltip": 1,  # One crosshair for all panels.
        "refresh": "15s",
        "time": {"from": "now-30m", "to": "now"},
        "templating": {"list": [job, model]},
        "panels": lay_out(sections),
    }
