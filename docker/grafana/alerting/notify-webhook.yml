apiVersion: 1
contactPoints:
  - orgId: 1
    name: demur-webhook
    receivers:
      - uid: demur-webhook
        type: webhook
        settings:
          url: $DEMUR_ALERT_WEBHOOK
          httpMethod: POST
policies:
  - orgId: 1
    receiver: demur-webhook
    group_by: [alertname, job]
    group_wait: 10s
    group_interval: 5m
    repeat_interval: 4h
