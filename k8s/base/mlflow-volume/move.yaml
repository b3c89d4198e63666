apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow-files}
spec:
  template:
    spec:
      securityContext: {fsGroup: 65534, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: mlflow}}
      initContainers:
        - name: move-files
          image: weightline-orchestrator
          command: [python, -m, weightline_jobs.deployment, move-mlflow-files, /data/artifacts]
          envFrom: [{configMapRef: {name: weightline-env}}, {secretRef: {name: weightline}}]
          volumeMounts: [{name: data, mountPath: /data}]
          resources: {requests: {cpu: 25m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
