# As they stand, these serve Qwen3-8B from the hub on one GPU. See docs/guides/kubernetes.md and examples/.

image:
  repository: launch-server
  tag: cuda
  pullPolicy: "" # Kubernetes' own default
  pullSecrets: [] # names

model:
  # hub: each pod downloads the model while it starts.
  # volume: pods read it from a shared volume, and never call the hub.
  # bucket: each pod streams it from S3, GCS or Azure.
  source: hub
  preset: qwen3-8b # one of configs/*.yaml, or "" for none
  path: "" # in place of the preset's: a name on the hub, a folder under /models, or a bucket's URL
  revision: "" # a commit on the hub. Set it in production.

args: [] # more flags, as strings: [--context-length, "8192"]. See docs/reference/settings.md.
env: []
envFrom: [] # such as a Secret with a bucket's keys

# A Secret that you create, and the keys to read from it. "" leaves a key out.
secret:
  name: "" # by default, the same as the Service's
  apiKey: api-key # without it, anyone who reaches the Service is served
  adminApiKey: ""
  hfToken: hf-token # for a gated model; the Secret need not have it

gpus: 1 # in each pod; 0 serves on the CPU
nodes: 1 # pods that hold one copy of the model between them. Above 1, this needs LeaderWorkerSet.
replicas: null # copies of the model. Unset, there is one at first, and upgrades leave the count alone.

# The page cache counts against the limit, so leave prefetch room for the checkpoint.
resources:
  requests: {cpu: "4", memory: 24Gi}
  limits: {memory: 24Gi}

# Seconds. The startup probe and the grace period follow them.
startupTimeout: null # the server's own, 1800
shutdownDelay: 5 # proxies still send requests for a moment after a pod is deleted
shutdownTimeout: 30

# For model.source: volume. Its read speed sets the cold start.
volume:
  download: true # a Job fills it from the hub. Turn this off if the model is already there.
  downloadResources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 8Gi}
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 100Gi

# Where compiled kernels are kept.
cache:
  # emptyDir: each pod compiles its own.
  # volume: the first pod fills it for the later ones.
  # image: the image's /cache, which --warm-cache may have filled. The root is then writable.
  type: emptyDir
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 5Gi

service:
  type: ClusterIP
  port: 80
  annotations: {}

serviceAccount:
  create: false
  name: "" # of one that exists, or of the one to create
  annotations: {} # such as a cloud's role

autoscaling:
  mode: none # or queue-length, or to-zero
  maxReplicas: 8
  running: 96 # requests that a replica should have in flight
  queueLength:
    minReplicas: 2
    queued: 8 # requests that a replica may have waiting
  toZero:
    idleSeconds: 300
    kedaNamespace: keda
    hosts: [] # names that clients use, besides the proxy Service's

disruptionBudget:
  enabled: true

# With several nodes, closes every port but HTTP to pods of other releases.
networkPolicy:
  enabled: true

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {} # those that your Prometheus selects

# For the Gateway API Inference Extension. Its endpoint picker is installed apart from this chart.
inferencePool:
  enabled: false
  endpointPicker: {name: "", port: 9002, failureMode: FailOpen}

podLabels: {}
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "30000"
# On OpenShift, which assigns them, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch # or every start would walk the volumes first
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {}
tolerations: []
affinity: {} # a nodeAffinity here replaces the one that keeps pods off GPUs before Ampere
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
