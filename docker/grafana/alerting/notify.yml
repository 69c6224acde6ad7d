# Without DEMUR_ALERT_WEBHOOK, alerts show in Grafana and are delivered nowhere.
apiVersion: 1
resetPolicies: [1]
