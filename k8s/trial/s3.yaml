# One MinIO process on one volume: enough for a trial, and no place for weights that matter.
apiVersion: v1
kind: Service
metadata: {name: s3}
spec:
  selector: {app.kubernetes.io/name: s3}
  ports: [{port: 9000}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: s3}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: s3}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: s3}}
  template:
    metadata: {labels: {app.kubernetes.io/name: s3}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: s3}}
      containers:
        - name: main
          image: minio
          command:
            - sh
            - -ec
            - |
              mkdir -p /data/s3/weightline # A folder at the top is a bucket.
              exec minio server --quiet --address :9000 --certs-dir /tmp/certs /data/s3
          env:
            - name: MINIO_ROOT_USER
              valueFrom: {secretKeyRef: {name: weightline, key: AWS_ACCESS_KEY_ID}}
            - name: MINIO_ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: weightline, key: AWS_SECRET_ACCESS_KEY}}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
            - {name: MINIO_CALLHOME_ENABLE, value: "off"}
            - {name: HOME, value: /tmp}
          volumeMounts: [{name: data, mountPath: /data}]
          resources: {requests: {cpu: 50m, memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: &ready
            httpGet: {path: /minio/health/cluster, port: 9000}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 200
          readinessProbe: {<<: *ready, periodSeconds: 10, failureThreshold: 6}
          livenessProbe: {<<: *ready, periodSeconds: 30, failureThreshold: 6}
