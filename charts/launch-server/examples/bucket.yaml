# Each pod streams the weights from a bucket, so there is no volume and no download Job.
# See docs/guides/buckets.md.
model:
  source: bucket
  path: s3://my-models/qwen3-8b/v1 # give each version its own prefix, so that a change rolls out
args: [--served-model-name, Qwen/Qwen3-8B]
env:
  - {name: AWS_REGION, value: us-east-1}
secret:
  name: launch-server
serviceAccount:
  create: true
  annotations:
    # The role must be able to list the bucket and read the prefix. This annotation is for EKS:
    # GKE needs none, and AKS has its own.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/launch-server
cache:
  type: image
# Weights that are downloaded but not yet on the GPU take at most half of the spare memory.
resources:
  requests: {memory: 16Gi}
  limits: {memory: 16Gi}
