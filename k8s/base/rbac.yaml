# No account may read or create a Secret, so keep secrets out of a cluster's `env` and out of
# `storage_options`. For a private registry, add `imagePullSecrets` to each.

# The webserver and the daemon: K8sRunLauncher starts, watches and terminates run pods.
apiVersion: v1
kind: ServiceAccount
metadata: {name: dagster}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: dagster}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  # To say why a run pod failed.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: dagster}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dagster}
subjects: [{kind: ServiceAccount, name: dagster}]
---
# Run pods, and the command line in the code location's pod: they start and supervise gangs.
apiVersion: v1
kind: ServiceAccount
metadata: {name: weightline}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: weightline}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [services], verbs: [create, delete]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: weightline}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weightline}
subjects: [{kind: ServiceAccount, name: weightline}]
---
# MLflow's tracking server may do nothing. Give it no access to the bucket.
apiVersion: v1
kind: ServiceAccount
metadata: {name: mlflow}
automountServiceAccountToken: false
---
# Workers, mlflow-files and backups need only the bucket.
apiVersion: v1
kind: ServiceAccount
metadata: {name: weightline-worker}
automountServiceAccountToken: false
