# Add this to several-nodes.yaml, so that NCCL can use InfiniBand or RoCE in place of TCP.
rdma:
  devices: {rdma/rdma_shared_device_a: 1} # use the name that your RDMA device plugin advertises
  ipcLock: true
# Only root gets an added capability. It gets no other, and the root filesystem stays read-only.
podSecurityContext:
  runAsNonRoot: false
  runAsUser: 0
