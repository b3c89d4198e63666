apiVersion: v1
kind: Namespace
metadata:
  name: weightline
  labels:
    # Relax these for workers that need `host_path`, the host's network, or IPC_LOCK for RDMA.
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Dagster and MLflow have no login, so only this namespace and `kubectl port-forward` reach them.
# That holds only if your network plugin enforces policies. If you add an Ingress, put a login in
# front of it and allow it here. Add its name to MLFLOW_SERVER_ALLOWED_HOSTS and
# MLFLOW_SERVER_CORS_ALLOWED_ORIGINS in mlflow.yaml, and set WEIGHTLINE_MLFLOW_URL.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: same-namespace-only}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
