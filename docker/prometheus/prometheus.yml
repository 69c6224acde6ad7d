global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  - job_name: demur
    authorization:
      credentials_file: /tmp/demur-api-key # Written by docker-compose.yml; empty without a key.
    static_configs:
      - targets: ["demur:8000"]
