apiVersion: 1
datasources:
  - name: Prometheus
    uid: demur-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    editable: false
    jsonData:
      timeInterval: 15s # The scrape interval.
      manageAlerts: false # Grafana has its own copy of Prometheus's alerts.
