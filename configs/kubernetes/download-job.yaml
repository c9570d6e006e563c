# From charts/launch-server, by `make manifests`: launch-server --values examples/volume.yaml
# Fills the model volume, so that no pod waits for the hub while it holds a GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: launch-server-download
  labels:
    app.kubernetes.io/name: launch-server
spec:
  backoffLimit: 4
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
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
      containers:
        - name: download
          image: "launch-server:cuda"
          command: [launch-server]
          args:
            - --config
            - /etc/launch-server/qwen3-8b.yaml
            - --download-only
            - --verify-checksums
          env:
            - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /models}
            - name: HF_TOKEN # for a gated or private model
              valueFrom:
                secretKeyRef: {name: "launch-server", key: "hf-token", optional: true}
          resources:
            limits:
              memory: 8Gi
            requests:
              cpu: "2"
              memory: 4Gi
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
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: launch-server-models
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
