# The defaults serve Qwen3-8B from the hub on one GPU. See docs/guides/kubernetes.md and examples/.

image:
  repository: launch-server
  tag: cuda # or cpu, or cpu-slim for one rank on the CPU; see docs/reference/deployment.md
  pullPolicy: "" # if empty, Kubernetes chooses
  pullSecrets: [] # names of Secrets

model:
  # hub: each pod downloads the model while it starts.
  # volume: pods read it from a shared volume, and never call the hub.
  # bucket: each pod streams it from S3, GCS or Azure.
  # image: pods mount it from an image, which each node pulls once.
  source: hub
  preset: qwen3-8b # one of configs/*.yaml, or "" for none
  path: "" # overrides the preset's model: a name on the hub, a folder under /models, or a bucket's URL
  revision: "" # a commit on the hub. Set it in production.
  image:
    reference: "" # for `source: image`. The image's root is mounted at /models.
    pullPolicy: "" # if empty, Kubernetes chooses

# Several models that are loaded on demand, in place of model.preset and model.path. Each entry has
# a name, a path, and any settings of its own. See examples/several-models.yaml.
models: []

args: [] # more flags, as strings: [--context-length, "8192"]. See docs/reference/settings.md.
env: []
envFrom: [] # such as a Secret with a bucket's keys

# A Secret that you create, and the keys to read from it. "" leaves a key out.
secret:
  name: "" # defaults to the Service's name
  apiKey: api-key # without an API key, anyone who can reach the Service may use it
  adminApiKey: ""
  hfToken: hf-token # for a gated model; this key may be missing from the Secret

gpus: 1 # in each pod; 0 serves on the CPU
nodes: 1 # pods that share one copy of the model. More than 1 needs LeaderWorkerSet 0.9 or later.
replicas: null # copies of the model. If null, an install makes one and upgrades keep the count.

# InfiniBand or RoCE between the nodes. See examples/rdma.yaml.
rdma:
  devices: {} # each pod's share of a device plugin's resources, such as {rdma/rdma_shared_device_a: 1}
  ipcLock: false # lets NCCL lock memory beyond the memlock limit. The pod must then run as root.

# The page cache counts against the limit, so leave room to prefetch the checkpoint.
resources:
  requests: {cpu: "4", memory: 24Gi}
  limits: {memory: 24Gi}

# These are in seconds. The startup probe and the grace period are computed from them.
startupTimeout: null # if null, the server's default of 1800
shutdownDelay: 5 # proxies still send requests for a moment after a pod is deleted
shutdownTimeout: 30

# The volume for `model.source: volume`. Its read speed determines the cold start.
volume:
  download: true # a Job downloads the model from the hub. Turn this off if the volume has it.
  downloadResources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 8Gi}
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 100Gi

# Where the kernels that the image lacks are kept. The image has those of the presets.
cache:
  # emptyDir: each pod compiles its own.
  # volume: a Job or the first pod compiles them, and later pods reuse them.
  # node: the first pod on each node compiles them into nodeCache.
  # image: the image's /cache, which --warm-cache may have filled. The root filesystem is then writable.
  type: emptyDir
  compileFor: [] # compute capabilities, such as [80, 89, 90], for which a Job with no GPU fills the volume
  compileResources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 8Gi}
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 5Gi

# A folder on each node that outlives its pods. Models from the hub or a bucket are downloaded into it.
nodeCache:
  path: "" # the folder, which must exist on the nodes. The chart creates a PersistentVolume for it.
  existingClaim: "" # or a claim for such a volume, if you may not create PersistentVolumes
  bucketLimitGb: 200 # the space for models from buckets, in GiB. Models from the hub are never evicted.

# Saves the prefix cache, so that a new pod does not compute known prompts again. The saved entries
# reveal the prompts. See docs/guides/scale-to-zero.md.
prefixCache:
  # none: nothing is saved.
  # node: in nodeCache, for later pods on the same node.
  # volume: in a volume that all pods share.
  # bucket: under `url`, with the keys or the identity that the pods have.
  type: none
  limitGb: 10
  url: ""
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 20Gi

tls:
  secret: "" # a Secret with tls.crt and tls.key. The server then answers only HTTPS.
  verifyClients: false # API routes then need a client certificate that the Secret's ca.crt has signed
rootPath: "" # the prefix under which a proxy serves the API, such as /llm
otlpTracesEndpoint: "" # a collector's address for OTLP over HTTP, such as http://collector:4318

service:
  type: ClusterIP
  port: 80
  annotations: {}

serviceAccount:
  create: false
  name: "" # an existing account, or the name for the one to create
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
    hosts: [] # other names that clients use; each must include the namespace, as in llm.NAMESPACE.example.com

disruptionBudget:
  enabled: true

# With several nodes, only this release's pods may reach any port other than HTTP.
networkPolicy:
  enabled: true

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {} # the labels that your Prometheus selects monitors by
  tlsConfig: {} # with tls.secret. By default, the certificate must name NAME.NAMESPACE.svc and match the Secret's ca.crt.

# The rules and the dashboard cover every release, so turn them on in only one.
prometheusRule:
  enabled: false # ships files/alerts.yaml
  labels: {} # the labels that your Prometheus selects rules by
grafanaDashboard:
  enabled: false # ships files/dashboard.json in a ConfigMap
  labels: {} # the labels that Grafana's sidecar selects by. If empty, grafana_dashboard: "1".
  annotations: {}

# For the Gateway API Inference Extension. Install its endpoint picker separately.
inferencePool:
  enabled: false
  endpointPicker: {name: "", port: 9002, failureMode: FailOpen}

podLabels: {}
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "30000"
# OpenShift assigns the user and group ids itself, so set all three to null there.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch # otherwise every start first walks through the volumes
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {}
tolerations: []
affinity: {} # a nodeAffinity here replaces the one that keeps pods off GPUs before Ampere
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
schedulerName: ""
dnsPolicy: ""
dnsConfig: {}
hostAliases: []
resourceClaims: [] # the pod's claims for dynamic resource allocation, which resources.claims names
workloadAnnotations: {} # for the Deployment or the LeaderWorkerSet

# The server and the Jobs get these volumes, so `args` may name files on them.
extraVolumes: []
extraVolumeMounts: []
# Only the server's pods get these. They are passed to Kubernetes as written.
initContainers: [] # one with `restartPolicy: Always` runs until the server has stopped
sidecars: []
lifecycle: {} # the server container's hooks
extraObjects: [] # other resources to install with the release, such as an Ingress or a ConfigMap
