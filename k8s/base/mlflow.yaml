apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec:
  selector: {app.kubernetes.io/name: mlflow}
  ports: [{port: 5000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: mlflow}}
  template:
    metadata: {labels: {app.kubernetes.io/name: mlflow}}
    spec:
      serviceAccountName: mlflow
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: wait-for-postgres
          image: postgres
          command: [sh, -c, until pg_isready --host postgres; do sleep 1; done]
          resources: {requests: {cpu: 10m, memory: 16Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      containers:
        - name: main
          image: weightline-orchestrator
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --app-name=weightline # Or a caller could have it serve its own password from /proc.
            - --backend-store-uri=postgresql+psycopg2://weightline@postgres/mlflow
            - --artifacts-destination=http://mlflow-files:5000/api/2.0/mlflow-artifacts/artifacts
          env:
            # mlflow-files fetches a whole file before it answers.
            - {name: MLFLOW_HTTP_REQUEST_TIMEOUT, value: "3600"}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: postgres, key: POSTGRES_PASSWORD}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # MLflow answers 403 to any other name. The last two are for `kubectl port-forward`.
            - name: MLFLOW_SERVER_ALLOWED_HOSTS
              value: "mlflow:5000,mlflow.$(NAMESPACE):5000,mlflow.$(NAMESPACE).svc:5000,\
                mlflow.$(NAMESPACE).svc.cluster.local:5000,localhost:*,127.0.0.1:*"
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
          resources: {requests: {cpu: 100m, memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: &ready
            httpGet: {path: /health, port: 5000}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 200
          readinessProbe: {<<: *ready, periodSeconds: 10, failureThreshold: 6}
          livenessProbe: {<<: *ready, periodSeconds: 30, failureThreshold: 6}
