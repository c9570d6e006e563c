# From charts/launch-server, by `make manifests`: launch-server --values examples/volume.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: launch-server
  labels:
    app.kubernetes.io/name: launch-server
spec:
  # No `replicas`: applying a fixed count would override the autoscaler.
  selector:
    matchLabels:
      app.kubernetes.io/name: launch-server
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # a rollout needs room for one more pod
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: launch-server
      annotations:
        prometheus.io/port: "30000"
        prometheus.io/scrape: "true"
    spec:
      terminationGracePeriodSeconds: 45 # --shutdown-delay, --shutdown-timeout, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      affinity:
        # The kernels need an Ampere GPU or a later one. NVIDIA's feature discovery sets this label.
        # A node that does not have the label is still eligible.
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.compute.major, operator: NotIn, values: ["5", "6", "7"]}
      containers:
        - name: server
          image: "launch-server:cuda"
          command: [launch-server]
          args:
            - --config
            - /etc/launch-server/qwen3-8b.yaml
            - --shutdown-delay
            - "5"
            - --shutdown-timeout
            - "30"
          env:
            - {name: LAUNCH_SERVER_HOST, value: 0.0.0.0}
            - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /models}
            - {name: LAUNCH_SERVER_CACHE_DIR, value: /cache}
            - {name: LAUNCH_SERVER_LOG_FORMAT, value: json}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - name: LAUNCH_SERVER_API_KEY
              valueFrom:
                secretKeyRef: {name: "launch-server", key: "api-key"}
          ports:
            - {name: http, containerPort: 30000}
          # Probe every second, because a ready pod gets no request until a probe has succeeded.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: 1830 # longer than --startup-timeout, so that the server can log which phase was stuck
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            limits:
              memory: 24Gi
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 24Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: launch-server-models
            readOnly: true
        - name: cache
          persistentVolumeClaim:
            claimName: launch-server-cache
        - name: tmp
          emptyDir: {}
