# Give each store a job of its own, with a name that begins with lob-streamer.
groups:
  - name: lob-streamer
    rules:
      - alert: StreamerDown
        expr: up{job=~"lob-streamer.*"} == 0 or absent(up{job=~"lob-streamer.*"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer.
          runbook: |
            The last line of its log names the cause, such as a wrong setting or a full disk.
            Start it again. It goes on from its last commit, and loses nothing that Kafka still has.

      - alert: StreamerDisconnected
        expr: streamer_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon has lost its feed.
          runbook: |
            The status page has the client's error. Check the brokers, their advertised addresses
            and the credentials, and that the output topic exists. The daemon keeps trying, and
            needs no restart.

      - alert: StreamerStoreStalled
        # A store that is only too slow stalls and recovers in turn, which the average covers. On a
        # thin feed reading goes on for hours without commits, which the second line covers.
        expr: |
          avg_over_time(streamer_store_stalled[4m]) > 0.25
          or (streamer_commit_wait_seconds > 60 unless streamer_connected == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store is not keeping up.
          runbook: |
            The log has the store's error. Check the disk, or the S3 endpoint and its credentials.
            Predictions go on until too much is uncommitted, and then reading waits. Nothing is
            lost while Kafka keeps the messages, and no restart is needed.

      - alert: StreamerFeedSilent
        # A symbol whose market is closed is not silent. The third line covers a feed that never
        # began or has long ended, and the last leaves a lost feed to StreamerDisconnected.
        expr: |
          ((sum by (job) (streamer_symbols{state=~"silent|no_book"}) > 0
            unless sum by (job) (streamer_symbols{state=~"live|warming_up|lagging"}) > 0)
          or sum by (job) (streamer_symbols{state!="dormant"}) == 0)
          unless max by (job) (streamer_connected) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No symbol is getting events.
          runbook: |
            Check the producer and the topic's name. `streamer rejects` shows whether messages come
            and are refused. If the market is only closed, give its hours in the setting `markets`.

      - alert: StreamerSymbolsSilent
        expr: |
          sum by (job) (streamer_symbols{state=~"silent|no_book"}) > 0
          and sum by (job) (streamer_symbols{state=~"live|warming_up|lagging"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some symbols get no events, while others do.
          runbook: |
            `streamer status` names them. One in the state `no_book` gets updates or trades, and
            waits for a whole book. For thinly traded symbols, raise the setting `silent_seconds`.
            For a delisted one, run `streamer forget SYMBOL`.

      - alert: StreamerBooksDropped
        # The flag is itself set only after a minute.
        expr: sum by (job) (streamer_flagged_symbols{flag="all_dropped"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Some symbols get books, but every one of them is dropped.
          runbook: |
            `streamer status` names them, each with the reason. `already_stored` means that their
            stamps lie in time that has been served: the producer is resending, or its clock has
            stepped back. If such books are really new, run `streamer forget SYMBOL`. `repeat`
            means a frozen feed. For any other reason, `streamer rejects` shows the books.

      - alert: StreamerFeedLate
        expr: sum by (job) (streamer_flagged_symbols{flag="late"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some symbols' books keep arriving over five seconds after their stamps.
          runbook: |
            `streamer status` names them, each with its delay. The daemon has no backlog, so the
            time is lost before it: look for a delayed subscription, a slow producer or a wrong
            clock. If you publish a recording, give `streamer publish` the flag `--restamp`.

      - alert: StreamerTradesStopped
        expr: sum by (job) (streamer_flagged_symbols{flag="trades_stopped"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some symbols still get books, but no more trades.
          runbook: |
            `streamer status` names them. Check the producer of the trades and their topic.
            Forecasts go on from the books alone, and are weaker.

      - alert: StreamerSignalStopped
        expr: sum by (job) (streamer_flagged_symbols{flag="signal_stopped"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some symbols still get books, but one of their signals has stopped.
          runbook: |
            `streamer status` names the symbols and their signals. Check the signal's producer, and
            `streamer rejects` for values that were refused. Forecasts go on without the signal, and
            use it again when it returns. To retire a signal for good, run `streamer forget SYMBOL`.

      - alert: StreamerClockOff
        expr: sum by (job) (streamer_flagged_symbols{flag="clock_off"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some symbols' books and trades are stamped by clocks that differ.
          runbook: |
            Books that lag their trades make the scores look better than anything one could trade.
            The status page gives each symbol's offset. Stamp both from one clock, and then
            `streamer exclude` the stretch in which they differed.

      - alert: StreamerLagGrowing
        expr: streamer_behind_seconds > 30 and deriv(streamer_lag_messages[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Predictions are late, and the backlog is growing.
          runbook: |
            If the daemon uses a whole core, add replicas (up to the number of partitions) or send
            Arrow batches. If not, look at the store and at the broker.

      - alert: StreamerRejects
        expr: |
          sum by (job) (rate(streamer_rejects_total[5m]))
          / (sum by (job) (rate(streamer_rejects_total[5m]))
            + sum by (job) (rate(streamer_events_total[5m]))) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the books are refused.
          runbook: |
            `streamer rejects` shows the newest, each with its reason and offset. Fix the
            producer. Refused books are neither predicted nor trained on.

      - alert: StreamerMessagesLost
        # A loss found at the start, before the first scrape, shows no increase.
        expr: |
          increase(streamer_lost_messages_total[30m]) > 0
          or (streamer_lost_messages_total > 0
            and time() - streamer_process_start_time_seconds < 1800)
        labels: {severity: warning}
        annotations:
          summary: Kafka deleted messages before the daemon had read them.
          runbook: |
            The log names the partition and the offsets. Each of its symbols has begun a new run.
            Make the topic's retention longer than the daemon's longest stop or lag.

      - alert: StreamerAdaptationFailing
        # An operator's own request may fail too, but the operator sees that at once.
        expr: |
          sum by (job) (
            increase(streamer_verdicts_total{outcome="failed", trigger!="operator"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: An adaptation has failed.
          runbook: |
            Serving goes on. The status page gives the verdict's reason: commonly too little memory,
            or the setting `deadline_seconds`. Once that is fixed, run `streamer adapt SYMBOL`.

      - alert: StreamerAdaptationOverdue
        expr: |
          max by (job) (streamer_oldest_request_seconds) > 12 * 3600
          or (max by (job) (streamer_oldest_request_seconds) > 3600
            and sum by (job) (increase(streamer_verdicts_total[1h])) == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A request for adaptation is not being answered.
          runbook: |
            Look in `streamer status` for symbols that are `unserved`: only a symbol's owner can
            answer. A replica trains at low priority, and at most `trainers` symbols at a time. Give
            it a spare core, or add replicas.

      - alert: StreamerWorseThanBase
        # The last two lines cover the symbols past `metric_symbols`, which have no series.
        expr: |
          (streamer_recent_log_loss_nats{forecaster="served"}
            - ignoring (forecaster) streamer_recent_log_loss_nats{forecaster="base"} > 0.01
            or max without (flag) (streamer_symbol_flag{flag="worse_than_base"}))
          and on (job, instance, symbol) streamer_symbol_state{state="live"}
          or (sum by (job) (streamer_flagged_symbols{flag="worse_than_base"}) > 0
            unless on (job) streamer_symbol_flag{flag="worse_than_base"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.symbol "A symbol" }} is served worse than the base would serve it.'
          runbook: |
            `streamer status` names the symbol. The daemon withdraws a clearly worse adapter, unless
            the symbol is pinned or was rolled back, or adaptation is paused. Run `streamer adapt
            SYMBOL`, whose gate also considers the base, or `streamer rollback SYMBOL`. If the
            adapter learnt from bad data, `streamer exclude` that stretch first.

      - alert: StreamerDiskFilling
        expr: |
          streamer_disk_free_bytes / streamer_disk_size_bytes < 0.05
          or (streamer_disk_free_bytes / streamer_disk_size_bytes < 0.25
            and predict_linear(streamer_disk_free_bytes[1h], 12 * 3600) < 0)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The store's disk is nearly full, or will be within twelve hours.
          runbook: |
            Lower the setting `keep_gb` or `keep_days`, or enlarge the disk. The events that
            adaptation needs never expire. All that the daemon has committed is safe.
