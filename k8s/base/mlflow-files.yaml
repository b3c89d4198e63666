# MLflow reads whatever place a caller names as a run's, so it must not hold the bucket's keys.
# This second server holds them, knows no runs, and serves one folder of the store.
# Move that folder if you change the project's id or the store.
# A download passes whole through the disks of both servers before it starts. So raise
# MLFLOW_HTTP_REQUEST_TIMEOUT where you load a large model, or use `weightline get`.
apiVersion: v1
kind: Service
metadata: {name: mlflow-files}
spec:
  selector: {app.kubernetes.io/name: mlflow-files}
  ports: [{port: 5000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow-files}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: mlflow-files}}
  template:
    metadata: {labels: {app.kubernetes.io/name: mlflow-files}}
    spec:
      serviceAccountName: weightline-worker
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: weightline-orchestrator
          command:
            - sh
            - -c
            - >-
              exec mlflow server --host=0.0.0.0 --port=5000 --workers=1 --artifacts-only
              --artifacts-destination="${WEIGHTLINE_STORE%/}/deployments/$DEPLOYMENT_ID/mlflow"
          envFrom: [{configMapRef: {name: weightline-env}}]
          env:
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: weightline, key: AWS_ACCESS_KEY_ID, optional: true}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: weightline, key: AWS_SECRET_ACCESS_KEY, optional: true}}
            - {name: MLFLOW_SERVER_ALLOWED_HOSTS, value: "mlflow-files:5000"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
          resources: {requests: {cpu: 25m, memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: &ready
            httpGet: {path: /health, port: 5000}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 200
          readinessProbe: {<<: *ready, periodSeconds: 10, failureThreshold: 6}
          livenessProbe: {<<: *ready, periodSeconds: 30, failureThreshold: 6}
