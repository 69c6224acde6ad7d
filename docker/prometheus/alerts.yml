# For Alertmanager. `python -m docker.grafana.build` makes Grafana's alert rules from these.
groups:
  - name: demur-alerts
    rules:
      - alert: DemurPromiseViolated
        expr: job_promise:demur_promise_violated:excess > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Labelled audit images show that a promise is broken.
          description: >-
            The alert's promise label names it. Have people check the accepted answers, label more
            audit images at /review, then run demur update and demur compare, and reload.
            See docs/monitoring.md#demurpromiseviolated.
      - alert: DemurAuditStopped
        expr: job_cause:demur_audit_stopped:excess > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The audit has stopped, so a broken promise would go unseen.
          description: >-
            The alert's cause label says why. The capture quota is full, the capture disk cannot be
            written, or the label store does not answer. See docs/monitoring.md#demurauditstopped.
      - alert: DemurAuditUnlabelled
        expr: job:demur_audit_waiting:excess > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No audit image has been labelled for a week.
          description: >-
            The live error says nothing of the images since. Label some at /review.
            See docs/monitoring.md#demurauditunlabelled.
      - alert: DemurOodRate
        expr: job:demur_ood:excess > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Far more images are flagged as foreign than was promised.
          description: >-
            The traffic is no longer like the calibration images, so no promise holds.
            Look at the flagged images and at who sends them. See docs/monitoring.md#demuroodrate.
      - alert: DemurSourceOodRate
        expr: job_source:demur_ood:excess > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Far more of one source's images are flagged as foreign than was promised.
          description: >-
            The alert's source label names it. Look at that camera or client.
            See docs/monitoring.md#demursourceoodrate.
      - alert: DemurDrift
        expr: job:demur_drift:excess > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The model's uncertainty has drifted from that on the calibration images.
          description: >-
            The images have changed, even if few are foreign. Label a sample to learn whether
            accuracy has too. See docs/monitoring.md#demurdrift.
      - alert: DemurDeferralRate
        expr: job:demur_deferrals:excess > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Far more images are deferred than on the calibration images.
          description: >-
            The people who review deferred images are getting more than planned.
            See docs/monitoring.md#demurdeferralrate.
      - alert: DemurLatency
        expr: job:demur_latency:excess > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than one request in twenty is slow.
          description: >-
            The dashboard's latency by stage shows where the time goes.
            See docs/monitoring.md#demurlatency.
      - alert: DemurErrors
        expr: job:demur_failures:excess > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Requests are failing, or being shed.
          description: >-
            Status 503 is overload, and 500 a fault that the service's log explains.
            See docs/monitoring.md#demurerrors.
      - alert: DemurDown
        expr: instance:demur_down:excess > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The service's metrics cannot be read.
          description: >-
            The service has stopped or cannot start, or Prometheus cannot reach it.
            See docs/monitoring.md#demurdown.
