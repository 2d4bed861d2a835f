# For a Prometheus without the Operator: add this job to its configuration.
scrape_configs:
  - job_name: lob-streamer # the alerts and dashboards select by this name
    scrape_interval: 10s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: app.kubernetes.io/name=lob-streamer}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
