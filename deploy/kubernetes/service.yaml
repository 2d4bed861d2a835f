# Any replica answers for all symbols. Metrics are each replica's own: scrape the pods, not this service.
apiVersion: v1
kind: Service
metadata:
  name: lob-streamer
spec:
  # While Kafka is down no pod is ready, and that is just when the status page is needed.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: lob-streamer
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lob-streamer
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: lob-streamer
