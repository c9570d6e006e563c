# Fills the model volume, so that no pod waits for the hub while it holds a GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: launch-server-download
spec:
  backoffLimit: 4
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: download
          image: launch-server:cuda
          command: [launch-server]
          args: [--config, /etc/launch-server/qwen3-8b.yaml, --download-only, --verify-checksums]
          env:
            - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /models}
            - name: HF_TOKEN # for a gated or private model
              valueFrom:
                secretKeyRef: {name: launch-server, key: hf-token, optional: true}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: launch-server-models}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
