# From charts/launch-server, by `make manifests`: launch-server-bucket --values examples/bucket.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "launch-server-bucket"
  labels:
    app.kubernetes.io/name: launch-server-bucket
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/launch-server
automountServiceAccountToken: false # the cloud's webhook mounts a token of its own
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: launch-server-bucket
  labels:
    app.kubernetes.io/name: launch-server-bucket
spec:
  # No `replicas`: applying a fixed count would override the autoscaler.
  selector:
    matchLabels:
      app.kubernetes.io/name: launch-server-bucket
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # a rollout needs room for one more pod
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: launch-server-bucket
      annotations:
        prometheus.io/port: "30000"
        prometheus.io/scrape: "true"
    spec:
      terminationGracePeriodSeconds: 45 # --shutdown-delay, --shutdown-timeout, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      serviceAccountName: "launch-server-bucket"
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
            - --model-path
            - s3://my-models/qwen3-8b/v1
            - --object-cache-gb
            - "0"
            - --shutdown-delay
            - "5"
            - --shutdown-timeout
            - "30"
            - --served-model-name
            - Qwen/Qwen3-8B
          env:
            - {name: LAUNCH_SERVER_HOST, value: 0.0.0.0}
            - {name: LAUNCH_SERVER_CACHE_DIR, value: /cache}
            - {name: LAUNCH_SERVER_LOG_FORMAT, value: json}
            - name: LAUNCH_SERVER_API_KEY
              valueFrom:
                secretKeyRef: {name: "launch-server", key: "api-key"}
            - name: AWS_REGION
              value: us-east-1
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
              memory: 16Gi
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 16Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: launch-server-bucket
  labels:
    app.kubernetes.io/name: launch-server-bucket
spec:
  selector:
    app.kubernetes.io/name: launch-server-bucket
  ports:
    - {name: http, port: 80, targetPort: http}
