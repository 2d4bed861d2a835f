# docker compose up                      a simulated market
# FEED=/my/books docker compose up       the files in that folder, at their own pace
name: lob-streamer

x-streamer: &streamer
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    kafka:
      condition: service_healthy

x-topic: &topic
  STREAMER_BROKERS: kafka:19092
  STREAMER_TOPIC: lob.books

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: STACK://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_NUM_PARTITIONS: 4
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LOG_RETENTION_HOURS: 6
      KAFKA_LOG_ROLL_HOURS: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/19092"]
      interval: 3s
      retries: 40

  daemon:
    <<: *streamer
    restart: unless-stopped
    stop_grace_period: 1m
    entrypoint: [sh, /stack/daemon.sh]
    ports: ["127.0.0.1:8470:8470"]
    environment:
      <<: *topic
      STREAMER_CONFIG: /data/token.toml
      STREAMER_TOKEN: ${STREAMER_TOKEN:-}
      STREAMER_KEEP_GB: 5
    volumes: ["data:/data", "./stack:/stack:ro"]

  feed:
    <<: *streamer
    restart: on-failure:3
    entrypoint: [sh, /stack/feed.sh]
    command: ${FEED_FLAGS:---speed 1}
    environment:
      <<: *topic
      FEED: ${FEED:+/feed}
    volumes:
      - ./stack:/stack:ro
      - {type: bind, source: "${FEED:-./stack}", target: /feed, read_only: true}
    healthcheck:
      disable: true

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["prometheus:/prometheus", "./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this machine may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      # The dashboards need nothing from the internet.
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  data:
  kafka:
  prometheus:
