apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the API server calls it, on the cluster's own loopback.
address: 127.0.0.1
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
featureGates: {ImageVolume: true} # on by default from 1.35
oomScoreAdj: 0
failSwapOn: false
volumePluginDir: /run/volume-plugins
clusterDNS: [10.244.0.1]
clusterDomain: cluster.local
resolvConf: ""
# The disk is the host's, and an image that is removed cannot be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
