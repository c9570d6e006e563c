# From charts/launch-server, by `make manifests`: launch-server --values examples/volume.yaml --namespace default --set autoscaling.mode=to-zero
# This needs KEDA and its HTTP add-on, 0.14 or later. A Service sends nothing to an unready pod,
# so clients call this proxy, which holds their requests until a pod is ready.
apiVersion: v1
kind: Service
metadata:
  name: launch-server-proxy
  namespace: "default"
spec:
  type: ExternalName
  externalName: keda-add-ons-http-interceptor-proxy.keda.svc.cluster.local
  ports:
    - {name: http, port: 8080}
---
apiVersion: http.keda.sh/v1beta1
kind: InterceptorRoute
metadata:
  name: launch-server
  namespace: "default"
  labels:
    app.kubernetes.io/name: launch-server
spec:
  target: {service: launch-server, port: 80}
  rules:
    # KEDA has one routing table for the cluster, so each name must include the namespace above.
    - hosts:
        - "launch-server-proxy.default"
        - "launch-server-proxy.default.svc"
        - "launch-server-proxy.default.svc.cluster.local"
  scalingMetric:
    concurrency: {targetValue: 96}
  timeouts:
    readiness: 10m # long enough to add a node and pull the image
    responseHeader: 10m # without streaming, the header follows the last token
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: launch-server
  namespace: "default"
  labels:
    app.kubernetes.io/name: launch-server
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: launch-server
  minReplicaCount: 0
  maxReplicaCount: 8
  cooldownPeriod: 300
  triggers:
    - type: external-push
      metadata:
        scalerAddress: keda-add-ons-http-external-scaler.keda:9090
        interceptorRoute: launch-server
