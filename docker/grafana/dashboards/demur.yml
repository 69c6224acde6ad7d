apiVersion: 1
providers:
  - name: Demur
    type: file
    folder: Demur
    disableDeletion: true
    allowUiUpdates: false
    options:
      path: /etc/grafana/dashboards
