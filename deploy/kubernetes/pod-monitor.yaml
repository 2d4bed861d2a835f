# For the Prometheus Operator: kubectl apply -f deploy/kubernetes/pod-monitor.yaml
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lob-streamer
spec:
  # The label's value becomes the job's name, which the alerts and dashboards select by.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: lob-streamer
  podMetricsEndpoints:
    - {port: http, interval: 10s}
