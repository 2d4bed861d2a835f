# promtool test rules deploy/prometheus/alerts.test.yml
# Each case asks which alerts fire, of all there are, so every other alert is checked to be quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy daemon
    interval: 1m
    input_series:
      - &up {series: 'up{job="lob-streamer"}', values: 1x120}
      - {series: 'streamer_connected', values: 1x120}
      - {series: 'streamer_symbols{state="live"}', values: 3x120}
      - {series: 'streamer_symbols{state="silent"}', values: 0x120}
      - {series: 'streamer_events_total', values: 0+6000x120}
      - {series: 'streamer_rejects_total{reason="crossed"}', values: 0+6x120}
      - {series: 'streamer_behind_seconds', values: 0x120}
      - {series: 'streamer_lag_messages', values: 0+1x120}
      - {series: 'streamer_lost_messages_total', values: 0x120}
      - {series: 'streamer_process_start_time_seconds', values: 0x120}
      - {series: 'streamer_verdicts_total{trigger="schedule", outcome="failed"}', values: 0x120}
      - {series: 'streamer_oldest_request_seconds', values: 0x120}
      - {series: 'streamer_recent_log_loss_nats{symbol="A", forecaster="served"}', values: 0.8x120}
      - {series: 'streamer_recent_log_loss_nats{symbol="A", forecaster="base"}', values: 0.9x120}
      - {series: 'streamer_symbol_state{symbol="A", state="live"}', values: 1x120}
      - {series: 'streamer_disk_size_bytes', values: 1000x120}
      - {series: 'streamer_disk_free_bytes', values: 900-1x120}
    promql_expr_test:
      - expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 2h
        exp_samples: []

  - name: a restart, then a stop
    interval: 1m
    input_series:
      - {series: 'up{job="lob-streamer"}', values: 1 0 0 1 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="StreamerDown"}', value: 1}]

  - name: no daemon is found
    interval: 1m
    input_series:
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="StreamerDown"}', value: 1}]

  - name: the broker goes away
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_connected', values: 1 0 1 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="StreamerDisconnected"}', value: 1}]

  - name: the feed stops
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_symbols{state="live"}', values: 3x9 0x20}
      - {series: 'streamer_symbols{state="silent"}', values: 0x9 3x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="StreamerFeedSilent"}', value: 1}]

  - name: the feed never begins
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_symbols{state="live"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="StreamerFeedSilent"}', value: 1}]

  - name: one symbol is delisted, and later the others go dormant too
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_symbols{state="live"}', values: 2x30 0x30}
      - {series: 'streamer_symbols{state="dormant"}', values: 1x30 3x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="StreamerFeedSilent"}', value: 1}]

  - name: the market is closed
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_symbols{state="live"}', values: 0x60}
      - {series: 'streamer_symbols{state="silent"}', values: 0x60}
      - {series: 'streamer_symbols{state="closed"}', values: 3x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []

  - name: one symbol stops
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_symbols{state="live"}', values: 2x30}
      - {series: 'streamer_symbols{state="silent"}', values: 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="StreamerSymbolsSilent"}', value: 1}]

  - name: a backlog grows, then shrinks
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_behind_seconds', values: 90x40}
      - {series: 'streamer_lag_messages', values: 0+1000x20 20000-500x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="StreamerLagGrowing"}', value: 1}]
      - expr: *firing
        eval_time: 35m
        exp_samples: []

  - name: every book is refused
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_events_total', values: 0x30}
      - {series: 'streamer_rejects_total{reason="bad_json"}', values: 0+60x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="StreamerRejects"}', value: 1}]

  - name: messages are lost before the first scrape, and again later
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_process_start_time_seconds', values: 0x120}
      - {series: 'streamer_lost_messages_total', values: 5x59 9x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="StreamerMessagesLost"}', value: 1}]
      - expr: *firing
        eval_time: 50m
        exp_samples: []
      - expr: *firing
        eval_time: 65m
        exp_samples: [{labels: '{alertname="StreamerMessagesLost"}', value: 1}]
      - expr: *firing
        eval_time: 2h
        exp_samples: []

  - name: the operator's request fails, then a scheduled one
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_verdicts_total{trigger="operator", outcome="failed"}', values: 0 1x119}
      - {series: 'streamer_verdicts_total{trigger="schedule", outcome="failed"}', values: 0x19 1x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="StreamerAdaptationFailing"}', value: 1}]
      - expr: *firing
        eval_time: 90m
        exp_samples: []

  - name: a long queue moves, then stalls
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_oldest_request_seconds', values: 3600+60x120}
      - {series: 'streamer_verdicts_total{trigger="schedule", outcome="kept"}', values: 0+1x40 40x80}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples: []
      - expr: *firing
        eval_time: 110m
        exp_samples: [{labels: '{alertname="StreamerAdaptationOverdue"}', value: 1}]

  - name: a queue moves too slowly
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_oldest_request_seconds', values: 43200+60x20}
      - {series: 'streamer_verdicts_total{trigger="schedule", outcome="kept"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="StreamerAdaptationOverdue"}', value: 1}]

  - name: an adapter trails the base until the market closes
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_recent_log_loss_nats{symbol="A", forecaster="served"}', values: 0.95x60}
      - {series: 'streamer_recent_log_loss_nats{symbol="A", forecaster="base"}', values: 0.9x60}
      - {series: 'streamer_symbol_state{symbol="A", state="live"}', values: 1x40 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples: [{labels: '{alertname="StreamerWorseThanBase"}', value: 1}]
      - expr: *firing
        eval_time: 50m
        exp_samples: []

  - name: the disk fills, until files expire
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_disk_size_bytes', values: 1000x120}
      - {series: 'streamer_disk_free_bytes', values: 240-1x30 210x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="StreamerDiskFilling"}', value: 1}]
      - expr: *firing
        eval_time: 2h
        exp_samples: []

  - name: the disk is nearly full
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_disk_size_bytes', values: 1000x20}
      - {series: 'streamer_disk_free_bytes', values: 40x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="StreamerDiskFilling"}', value: 1}]

  - name: a lost feed is one alert, although the daemon then has no symbols
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_connected{job="lob-streamer"}', values: 1 0x20}
      - {series: 'streamer_symbols{job="lob-streamer", state="live"}', values: 3 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="StreamerDisconnected"}', value: 1}]

  - name: the daemon of a second store stops
    interval: 1m
    input_series:
      - *up
      - {series: 'up{job="lob-streamer-trial"}', values: 1 0x10}
      - {series: 'up{job="another-program"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="StreamerDown"}', value: 1}]

  - name: the store stalls once, and later again and again
    interval: 20s
    input_series:
      - {series: 'up{job="lob-streamer"}', values: 1x60}
      - {series: 'streamer_store_stalled', values: 0x14 1 1 0x16 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: []
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="StreamerStoreStalled"}', value: 1}]

  - name: all books of a symbol are dropped for a while
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_flagged_symbols{flag="all_dropped"}', values: 0x5 1x5 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="StreamerBooksDropped"}', value: 1}]
      - expr: *firing
        eval_time: 15m
        exp_samples: []

  - name: trades stop, and later come back with another clock
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_flagged_symbols{flag="pinned"}', values: 2x60}
      - {series: 'streamer_flagged_symbols{flag="trades_stopped"}', values: 1x20 0x40}
      - {series: 'streamer_flagged_symbols{flag="clock_off"}', values: 0x20 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 18m
        exp_samples: [{labels: '{alertname="StreamerTradesStopped"}', value: 1}]
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="StreamerClockOff"}', value: 1}]

  - name: a feed is late, and catches up
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_flagged_symbols{flag="late"}', values: 1x10 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="StreamerFeedLate"}', value: 1}]
      - expr: *firing
        eval_time: 15m
        exp_samples: []

  - name: a signal stops, and comes back
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_flagged_symbols{flag="signal_stopped"}', values: 1x20 0x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples: [{labels: '{alertname="StreamerSignalStopped"}', value: 1}]
      - expr: *firing
        eval_time: 25m
        exp_samples: []

  - name: a symbol that the page flags as worse than the base
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_symbol_flag{symbol="A", flag="worse_than_base"}', values: 1x60}
      - {series: 'streamer_symbol_state{symbol="A", state="live"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples: [{labels: '{alertname="StreamerWorseThanBase"}', value: 1}]

  - name: a symbol that has no series of its own is worse than the base
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_flagged_symbols{flag="worse_than_base"}', values: 1x40 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples: [{labels: '{alertname="StreamerWorseThanBase"}', value: 1}]
      - expr: *firing
        eval_time: 45m
        exp_samples: []

  - name: a commit waits for Kafka, and later for the store
    interval: 1m
    input_series:
      - *up
      - {series: 'streamer_connected', values: 0x5 1x20}
      - {series: 'streamer_commit_wait_seconds', values: 0+60x5 0x4 0+60x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="StreamerDisconnected"}', value: 1}]
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="StreamerStoreStalled"}', value: 1}]
