# The release's values.yaml and each of its examples, without their comments.
values:
  image:
    repository: launch-server
    tag: cuda
    pullPolicy: ''
    pullSecrets: []
  model: {source: hub, preset: qwen3-8b, path: '', revision: ''}
  args: []
  env: []
  envFrom: []
  secret: {name: '', apiKey: api-key, adminApiKey: '', hfToken: hf-token}
  gpus: 1
  nodes: 1
  replicas: null
  resources:
    requests: {cpu: '4', memory: 24Gi}
    limits: {memory: 24Gi}
  startupTimeout: null
  shutdownDelay: 5
  shutdownTimeout: 30
  volume:
    download: true
    downloadResources:
      requests: {cpu: '2', memory: 4Gi}
      limits: {memory: 8Gi}
    existingClaim: ''
    storageClass: ''
    accessMode: ReadWriteMany
    size: 100Gi
  cache: {type: emptyDir, existingClaim: '', storageClass: '', accessMode: ReadWriteMany, size: 5Gi}
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  serviceAccount:
    create: false
    name: ''
    annotations: {}
  autoscaling:
    mode: none
    maxReplicas: 8
    running: 96
    queueLength: {minReplicas: 2, queued: 8}
    toZero:
      idleSeconds: 300
      kedaNamespace: keda
      hosts: []
  disruptionBudget: {enabled: true}
  networkPolicy: {enabled: true}
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  inferencePool:
    enabled: false
    endpointPicker: {name: '', port: 9002, failureMode: FailOpen}
  podLabels: {}
  podAnnotations: {prometheus.io/scrape: 'true', prometheus.io/port: '30000'}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ''
  runtimeClassName: ''
bucket:
  model: {source: bucket, path: 's3://my-models/qwen3-8b/v1'}
  args: [--served-model-name, Qwen/Qwen3-8B]
  env:
  - {name: AWS_REGION, value: us-east-1}
  secret: {name: launch-server}
  serviceAccount:
    create: true
    annotations: {eks.amazonaws.com/role-arn: 'arn:aws:iam::111122223333:role/launch-server'}
  cache: {type: image}
  resources:
    requests: {memory: 16Gi}
    limits: {memory: 16Gi}
cpu:
  image: {tag: cpu}
  model: {preset: laptop-cpu}
  gpus: 0
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 2Gi}
gateway:
  inferencePool:
    enabled: true
    endpointPicker: {name: launch-server-epp}
  serviceMonitor: {enabled: true}
  autoscaling: {mode: queue-length}
several-nodes:
  model: {preset: qwen3-32b-tp2}
  nodes: 2
  gpus: 1
  secret: {name: launch-server}
  resources:
    requests: {memory: 80Gi}
    limits: {memory: 80Gi}
volume:
  model: {source: volume}
  cache: {type: volume}
