# From charts/launch-server, by `make manifests`: launch-server-nodes --values examples/several-nodes.yaml
# Traffic between nodes has no authentication or encryption, and Gloo and NCCL pick its ports at random.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: launch-server-nodes
  labels:
    app.kubernetes.io/name: launch-server-nodes
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: launch-server-nodes
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 30000}
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: launch-server-nodes
---
# This needs LeaderWorkerSet 0.9 or later. Before that, maxUnavailable: 0 creates no pods.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # The controller creates a headless Service with this name, so it must differ from our Service's.
  name: launch-server-nodes-group
  labels:
    app.kubernetes.io/name: launch-server-nodes
spec:
  # No `replicas`: applying a fixed count would override the autoscaler.
  startupPolicy: LeaderCreated # node 0 is not ready until the others have joined it
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 0} # a rollout needs room for one more group
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart # a node cannot join a group that has started
    workerTemplate: # the leader uses this template too
      metadata:
        labels:
          app.kubernetes.io/name: launch-server-nodes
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
              - /etc/launch-server/qwen3-32b-tp2.yaml
              - --tp-size
              - "2"
              - --nnodes
              - "2"
              - --node-rank
              - $(NODE_RANK)
              - --dist-init-addr
              - $(LWS_LEADER_ADDRESS):29500
              - --shutdown-delay
              - "5"
              - --shutdown-timeout
              - "30"
            env:
              - {name: LAUNCH_SERVER_HOST, value: 0.0.0.0}
              - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /models}
              - {name: LAUNCH_SERVER_CACHE_DIR, value: /cache}
              - {name: LAUNCH_SERVER_LOG_FORMAT, value: json}
              - name: LAUNCH_SERVER_API_KEY
                valueFrom:
                  secretKeyRef: {name: "launch-server", key: "api-key"}
              - name: NODE_RANK
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']
              - name: HF_TOKEN # for a gated or private model
                valueFrom:
                  secretKeyRef: {name: "launch-server", key: "hf-token", optional: true}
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
                memory: 80Gi
                nvidia.com/gpu: 1
              requests:
                cpu: "4"
                memory: 80Gi
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - name: models
                mountPath: /models
              - name: cache
                mountPath: /cache
              - name: tmp
                mountPath: /tmp
              - name: shm
                mountPath: /dev/shm
        volumes:
          - name: models
            emptyDir: {}
          - name: cache
            emptyDir: {}
          - name: tmp
            emptyDir: {}
          - name: shm
            emptyDir:
              medium: Memory
---
apiVersion: v1
kind: Service
metadata:
  name: launch-server-nodes
  labels:
    app.kubernetes.io/name: launch-server-nodes
spec:
  selector:
    app.kubernetes.io/name: launch-server-nodes
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: http, port: 80, targetPort: http}
