# The service, Prometheus and Grafana. docs/deployment.md lists the variables.
name: demur

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # Unlike the default, it rotates.

services:
  demur:
    <<: *confined
    image: demur:cpu
    pull_policy: build
    build:
      context: .
      target: cpu
    ports: ["127.0.0.1:${DEMUR_PORT:-8000}:8000"]
    env_file: [{path: .env, required: false}] # For any serving setting.
    environment:
      - DEMUR_MODEL=/model
      - DEMUR_MODELS=${DEMUR_BUNDLES:+/model}
      - DEMUR_HOST=0.0.0.0
      - DEMUR_PORT=8000
      # These come from the shell too.
      - DEMUR_API_KEY
      - DEMUR_WORKERS
      - DEMUR_OOD_RATE
      - DEMUR_MAX_ERROR
      - DEMUR_MAX_DEFER
      - DEMUR_MAX_MISS
      - DEMUR_COVERAGE
      - DEMUR_CLASS_COVERAGE
      - DEMUR_LOG_LEVEL
      - DEMUR_CAPTURE=${DEMUR_CAPTURE:-${DEMUR_REVIEW_KEY:+/captures}}
      - DEMUR_RECORD=${DEMUR_RECORD:-${DEMUR_RECORDS:+/record}}
      - DEMUR_AUDIT_RATE
      - DEMUR_REVIEW_KEY
      - DEMUR_REVIEW_DATABASE=${DEMUR_REVIEW_DATABASE:-${DEMUR_POSTGRES_PASSWORD:+postgresql://demur@postgres/demur}}
      - PGPASSWORD=${DEMUR_POSTGRES_PASSWORD:-${PGPASSWORD:-}}
    depends_on:
      postgres: {condition: service_healthy, required: false}
    volumes:
      - ${DEMUR_CAPTURES:-captures}:/captures
      - ${DEMUR_RECORDS:-record}:/record
      - type: bind
        source: ${DEMUR_BUNDLES:-${DEMUR_BUNDLE:-./models/mnist}}
        target: /model
        read_only: true
        bind: {create_host_path: false}
    tmpfs: [/tmp] # The workers' shared metrics.
    stop_grace_period: 100s # The longest that a request may take by default, and time to exit.

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${DEMUR_PROMETHEUS_PORT:-9090}:9090"]
    environment: [DEMUR_API_KEY]
    # Prometheus reads a key from a file only.
    entrypoint:
      - /bin/sh
      - -c
      - printf %s "$$DEMUR_API_KEY" > /tmp/demur-api-key && exec prometheus "$$@"
      - prometheus
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    tmpfs: [/tmp]

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    depends_on: [prometheus]
    ports: ["127.0.0.1:${DEMUR_GRAFANA_PORT:-3000}:3000"]
    environment:
      GF_SERVER_ROOT_URL: http://127.0.0.1:${DEMUR_GRAFANA_PORT:-3000}/
    volumes:
      - ./docker/grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./docker/grafana/dashboard.json:/etc/grafana/dashboards/demur.json:ro
      - ./docker/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./docker/grafana/alerting/rules.json:/etc/grafana/provisioning/alerting/rules.json:ro
      # Without a webhook there is no relay, so the variable also picks the file.
      - ./docker/grafana/alerting/notify${DEMUR_ALERT_WEBHOOK:+-webhook}.yml:/etc/grafana/provisioning/alerting/notify.yml:ro
    tmpfs: # All that Grafana knows comes from the files above, so it keeps nothing.
      - /tmp
      - /var/lib/grafana:mode=1777

  postgres: # For the labels, in place of SQLite.
    <<: *confined
    profiles: [postgres]
    image: postgres:17.6-bookworm
    user: postgres
    ports: ["127.0.0.1:${DEMUR_POSTGRES_PORT:-5432}:5432"]
    environment:
      POSTGRES_USER: demur
      POSTGRES_PASSWORD: ${DEMUR_POSTGRES_PASSWORD:-}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, demur]
      interval: 2s
      retries: 30
    volumes:
      - labels:/var/lib/postgresql/data
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]

  webhook-relay: # It keeps the webhook's URL, which is often a secret, from Grafana's viewers.
    <<: *confined
    image: python:3.11.14-slim-bookworm
    scale: 0${DEMUR_ALERT_WEBHOOK:+1}
    user: "10001:10001"
    init: true
    command: [python, /opt/webhook_relay.py, 0.0.0.0, "9095"]
    environment:
      DEMUR_ALERT_WEBHOOK: ${DEMUR_ALERT_WEBHOOK:-}
    volumes:
      - ./docker/webhook_relay.py:/opt/webhook_relay.py:ro

volumes:
  captures:
  labels:
  metrics:
  record:
