global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: lob-streamer
    static_configs:
      - targets: ["daemon:8470"]
