# Every expression behind the alerts. Each alert, in Prometheus and in Grafana, fires when one of
# the `:excess` series stays above zero. A job is one service, with any number of replicas.
# Under `--models`, `model_name` tells its models apart.
# The rules are one group, because each reads those above it.
groups:
  - name: demur-recording
    rules:
      # Settings.
      - {record: "demur:effect_size", expr: "0.05"} # The least change that is worth a page.
      - {record: "demur:min_images_for_rates", expr: "100"}
      - {record: "demur:min_images_for_drift", expr: "300"}
      - {record: "demur:min_requests_for_latency", expr: "20"}
      - {record: "demur:max_p95_seconds", expr: "1", labels: {route: /predict}}
      - {record: "demur:max_p95_seconds", expr: "5", labels: {route: /predict/batch}}
      - {record: "demur:max_p95_seconds", expr: "5", labels: {route: "/v2/models/{model}/infer"}}
      - {record: "demur:min_failures", expr: "5"}
      - {record: "demur:max_failure_ratio", expr: "0.02"}

      # Images in two windows. The long one counts only for a service that is slow and not idle.
      - record: job:demur_predictions:increase
        labels: {window: short}
        expr: sum by (job, model_name) (increase(demur_predictions_total[10m])) > 0
      - record: job:demur_predictions:increase
        labels: {window: long}
        expr: |
          sum by (job, model_name) (increase(demur_predictions_total[6h]))
          and sum by (job, model_name) (increase(demur_predictions_total[1h])) > 0
          unless on (job, model_name)
            job:demur_predictions:increase{window="short"} >= scalar(demur:min_images_for_drift)

      # The other counters, in the same windows.
      - record: job:demur_ood:increase
        labels: {window: short}
        expr: sum by (job, model_name) (increase(demur_ood_total[10m]))
      - record: job:demur_ood:increase
        labels: {window: long}
        expr: sum by (job, model_name) (increase(demur_ood_total[6h]))
      - record: job:demur_expected_ood:increase
        labels: {window: short}
        expr: sum by (job, model_name) (increase(demur_expected_ood_total[10m]))
      - record: job:demur_expected_ood:increase
        labels: {window: long}
        expr: sum by (job, model_name) (increase(demur_expected_ood_total[6h]))
      - record: job:demur_deferrals:increase
        labels: {window: short}
        expr: sum by (job, model_name) (increase(demur_deferrals_total[10m]))
      - record: job:demur_deferrals:increase
        labels: {window: long}
        expr: sum by (job, model_name) (increase(demur_deferrals_total[6h]))
      - record: job:demur_expected_deferrals:increase
        labels: {window: short}
        expr: sum by (job, model_name) (increase(demur_expected_deferrals_total[10m]))
      - record: job:demur_expected_deferrals:increase
        labels: {window: long}
        expr: sum by (job, model_name) (increase(demur_expected_deferrals_total[6h]))
      - record: job:demur_calibration_variance:increase
        labels: {window: short}
        expr: sum by (job, model_name) (increase(demur_calibration_variance_total[10m]))
      - record: job:demur_calibration_variance:increase
        labels: {window: long}
        expr: sum by (job, model_name) (increase(demur_calibration_variance_total[6h]))
      # Only the model in use, so that drift starts afresh with a new one.
      - record: job_score_le:demur_percentile:increase
        labels: {window: short}
        expr: |
          sum by (job, model_name, score, le) (
            increase(demur_percentile_bucket[10m]) and on (job, model_name, model) demur_model_info
          )
      - record: job_score_le:demur_percentile:increase
        labels: {window: long}
        expr: |
          sum by (job, model_name, score, le) (
            increase(demur_percentile_bucket[6h]) and on (job, model_name, model) demur_model_info
          )

      # The noise floor: scale × √(1 / calibration images + 1 / images in the window).
      - record: job:demur_noise_scale:max
        expr: max by (job, model_name) (demur_noise_scale)
      - record: job:demur_calibration_variance:mean
        expr: job:demur_calibration_variance:increase / job:demur_predictions:increase
      - record: job:demur_noise_floor:rates
        expr: |
          sqrt(job:demur_calibration_variance:mean + 1 / job:demur_predictions:increase)
          * on (job, model_name) group_left job:demur_noise_scale:max
      - record: job_score:demur_percentile_count:increase
        expr: sum without (le) (job_score_le:demur_percentile:increase{le="+Inf"}) > 0
      - record: job:demur_noise_floor:drift
        expr: |
          sqrt(
            job:demur_calibration_variance:mean
            + 1 / min without (score) (job_score:demur_percentile_count:increase)
          )
          * on (job, model_name) group_left job:demur_noise_scale:max

      # Rates. A limit lies the effect size and the noise floor above what is expected, on the
      # scale arcsin √rate, where every rate is equally noisy.
      - record: job:demur_ood:ratio
        expr: job:demur_ood:increase / job:demur_predictions:increase
      - record: job:demur_ood:promised
        expr: max by (job, model_name) (demur_promised_rate{promise="ood_rate"})
      - record: job:demur_ood:expected # The promised rate, or the class mix's own if it is higher.
        expr: |
          job:demur_expected_ood:increase / job:demur_predictions:increase
            > on (job, model_name) group_left job:demur_ood:promised
          or 0 * job:demur_predictions:increase + on (job, model_name) group_left job:demur_ood:promised
      - record: job:demur_ood:limit
        expr: |
          sin(clamp_max(
            asin(sqrt(clamp_max(job:demur_ood:expected, 1)))
              + scalar(demur:effect_size) + job:demur_noise_floor:rates,
            pi() / 2
          )) ^ 2
      - record: job:demur_ood:excess
        expr: |
          max by (job, model_name) (
            clamp_max(job:demur_ood:ratio, 1) - job:demur_ood:limit
            and job:demur_predictions:increase >= scalar(demur:min_images_for_rates)
          )
      - record: job:demur_deferrals:ratio
        expr: job:demur_deferrals:increase / job:demur_predictions:increase
      - record: job:demur_deferrals:expected # Each flag defers, so the OOD promise is allowed for.
        expr: |
          job:demur_ood:expected
          + (job:demur_expected_deferrals:increase - job:demur_expected_ood:increase)
            / job:demur_predictions:increase
      - record: job:demur_deferrals:limit
        expr: |
          sin(clamp_max(
            asin(sqrt(clamp_max(job:demur_deferrals:expected, 1)))
              + scalar(demur:effect_size) + job:demur_noise_floor:rates,
            pi() / 2
          )) ^ 2
      - record: job:demur_deferrals:excess
        expr: |
          max by (job, model_name) (
            clamp_max(job:demur_deferrals:ratio, 1) - job:demur_deferrals:limit
            and job:demur_predictions:increase >= scalar(demur:min_images_for_rates)
          )

      # The OOD rate of each source, by the same reasoning.
      - record: job_source:demur_predictions:increase
        labels: {window: short}
        expr: sum by (job, model_name, source) (increase(demur_source_predictions_total[10m])) > 0
      - record: job_source:demur_predictions:increase
        labels: {window: long}
        expr: |
          sum by (job, model_name, source) (increase(demur_source_predictions_total[6h]))
          and sum by (job, model_name, source) (increase(demur_source_predictions_total[1h])) > 0
          unless on (job, model_name, source)
            job_source:demur_predictions:increase{window="short"}
            >= scalar(demur:min_images_for_rates)
      - record: job_source:demur_ood:increase
        labels: {window: short}
        expr: sum by (job, model_name, source) (increase(demur_source_ood_total[10m]))
      - record: job_source:demur_ood:increase
        labels: {window: long}
        expr: sum by (job, model_name, source) (increase(demur_source_ood_total[6h]))
      - record: job_source:demur_expected_ood:increase
        labels: {window: short}
        expr: sum by (job, model_name, source) (increase(demur_source_expected_ood_total[10m]))
      - record: job_source:demur_expected_ood:increase
        labels: {window: long}
        expr: sum by (job, model_name, source) (increase(demur_source_expected_ood_total[6h]))
      - record: job_source:demur_calibration_variance:increase
        labels: {window: short}
        expr: sum by (job, model_name, source) (increase(demur_source_calibration_variance_total[10m]))
      - record: job_source:demur_calibration_variance:increase
        labels: {window: long}
        expr: sum by (job, model_name, source) (increase(demur_source_calibration_variance_total[6h]))
      - record: job_source:demur_ood:ratio
        expr: job_source:demur_ood:increase / job_source:demur_predictions:increase
      - record: job_source:demur_ood:expected
        expr: |
          job_source:demur_expected_ood:increase / job_source:demur_predictions:increase
            > on (job, model_name) group_left job:demur_ood:promised
          or 0 * job_source:demur_predictions:increase + on (job, model_name) group_left job:demur_ood:promised
      - record: job_source:demur_noise_floor:rates
        expr: |
          sqrt((job_source:demur_calibration_variance:increase + 1) / job_source:demur_predictions:increase)
          * on (job, model_name) group_left job:demur_noise_scale:max
      - record: job_source:demur_ood:limit
        expr: |
          sin(clamp_max(
            asin(sqrt(clamp_max(job_source:demur_ood:expected, 1)))
              + scalar(demur:effect_size) + job_source:demur_noise_floor:rates,
            pi() / 2
          )) ^ 2
      - record: job_source:demur_ood:excess
        expr: |
          max by (job, model_name, source) (
            clamp_max(job_source:demur_ood:ratio, 1) - job_source:demur_ood:limit
            and job_source:demur_predictions:increase >= scalar(demur:min_images_for_rates)
          )

      # Drift: the largest gap between the percentiles' cumulative shares and the diagonal.
      - record: job_score:demur_drift:distance
        expr: |
          max without (le) (abs(
            job_score_le:demur_percentile:increase
              / ignoring (le) group_left job_score:demur_percentile_count:increase
            - on (job, model_name, le) group_left
              max by (job, model_name, le) (label_replace(demur_percentile_diagonal, "le", "$1", "edge", "(.*)"))
          ))
          and on (job, model_name, window) job:demur_predictions:increase
      - record: job:demur_drift:limit
        expr: scalar(demur:effect_size) + job:demur_noise_floor:drift
      - record: job:demur_drift:excess
        expr: |
          max by (job, model_name) (
            job_score:demur_drift:distance - ignoring (score) group_left job:demur_drift:limit
            and job_score:demur_percentile_count:increase >= scalar(demur:min_images_for_drift)
          )

      # Mean confidence estimates accuracy, for as long as the OOD excess is not above zero.
      - record: job:demur_confidence:mean
        expr: |
          sum by (job, model_name) (increase(demur_confidence_sum[10m]))
          / (sum by (job, model_name) (increase(demur_confidence_count[10m])) > 0)

      # The service has tested this itself, from reviewers' labels.
      - record: job_promise:demur_promise_violated:excess
        expr: max by (job, model_name, promise) (demur_promise_violated)
      - record: job_cause:demur_audit_stopped:excess # An audit that is off was asked for.
        expr: max by (job, model_name, cause) (demur_audit_stopped{cause!="off"})
      - record: job:demur_audit_waiting:excess # In days, past a week.
        expr: min by (job, model_name) (demur_audit_waiting_seconds) / 86400 - 7

      # The service itself.
      - record: job_route:demur_request_duration_seconds:p95
        expr: |
          histogram_quantile(0.95, sum by (job, model_name, route, le) (
            rate(demur_request_duration_seconds_bucket{route=~"/predict.*|.*/infer"}[5m])
          )) >= 0
      - record: job_route:demur_requests:increase
        expr: sum by (job, model_name, route) (increase(demur_requests_total{route=~"/predict.*|.*/infer"}[5m]))
      - record: job:demur_latency:excess
        expr: |
          max by (job, model_name) (
            job_route:demur_request_duration_seconds:p95 - on (route) group_left demur:max_p95_seconds
            and job_route:demur_requests:increase >= scalar(demur:min_requests_for_latency)
          )
      - record: job:demur_server_errors:increase
        expr: sum by (job, model_name) (increase(demur_requests_total{status=~"5.."}[5m]))
      - record: job:demur_shed:increase
        expr: sum by (job, model_name) (increase(demur_shed_total[5m]))
      # The larger of the two: a shed request is a 503 as well, but an image shed from a batch is not.
      - record: job:demur_failures:increase
        expr: |
          job:demur_server_errors:increase > job:demur_shed:increase or job:demur_shed:increase
      - record: job:demur_successes:increase
        expr: sum by (job, model_name) (increase(demur_requests_total{route=~"/predict.*|.*/infer", status="200"}[5m]))
      - record: job:demur_failures:ratio
        expr: |
          job:demur_failures:increase
            / (job:demur_failures:increase + job:demur_successes:increase > 0)
          or job:demur_failures:increase > bool 0
          or 0 * job:demur_successes:increase
      - record: job:demur_failures:excess
        expr: |
          job:demur_failures:ratio - scalar(demur:max_failure_ratio)
          and job:demur_failures:increase >= scalar(demur:min_failures)
      - record: instance:demur_down:excess
        expr: max by (job, instance) (1 - up{job=~"demur.*"}) or absent(up{job=~"demur.*"})
