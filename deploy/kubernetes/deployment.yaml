apiVersion: apps/v1
kind: Deployment
metadata:
  name: lob-streamer
spec:
  replicas: 3 # those past the number of partitions stand by
  selector:
    matchLabels:
      app.kubernetes.io/name: lob-streamer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lob-streamer
    spec:
      # A service called "streamer" would set STREAMER_PORT, and an unknown setting is an error.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: lob-streamer
      containers:
        - name: daemon
          image: lob-streamer
          args: [run]
          envFrom:
            - configMapRef: {name: lob-streamer}
            - secretRef: {name: lob-streamer}
          ports:
            - {name: http, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            # One core serves and one trains. A limit on CPU would let training throttle serving.
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
