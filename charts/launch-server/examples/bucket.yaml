# No volume and no download Job: each pod streams the weights. See docs/guides/buckets.md.
model:
  source: bucket
  path: s3://my-models/qwen3-8b/v1 # a new prefix for each version is a rollout
args: [--served-model-name, Qwen/Qwen3-8B]
env:
  - {name: AWS_REGION, value: us-east-1}
secret:
  name: launch-server
serviceAccount:
  create: true
  annotations:
    # A role that may list the bucket and read the prefix. GKE needs no annotation, and AKS has its own.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/launch-server
cache:
  type: image
# The download runs ahead of the GPU by at most half of the spare memory.
resources:
  requests: {memory: 16Gi}
  limits: {memory: 16Gi}
