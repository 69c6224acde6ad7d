# Every viewer can read a contact point's URL, so the real one is known only to the relay.
apiVersion: 1
contactPoints:
  - orgId: 1
    name: demur-webhook
    receivers:
      - uid: demur-webhook
        type: webhook
        settings:
          url: http://webhook-relay:9095/
          httpMethod: POST
policies:
  - orgId: 1
    receiver: demur-webhook
    group_by: [alertname, job]
    group_wait: 10s
    group_interval: 5m
    repeat_interval: 4h
