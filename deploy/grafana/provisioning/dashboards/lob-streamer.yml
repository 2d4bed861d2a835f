apiVersion: 1
providers:
  - name: lob-streamer
    type: file
    options:
      path: /etc/grafana/dashboards
