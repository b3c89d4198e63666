store: ${WEIGHTLINE_STORE}
tracking: http://mlflow:5000
default_cluster: kubernetes

clusters:
  kubernetes:
    kind: kubernetes
    image: ${WEIGHTLINE_WORKER_IMAGE}
    service_account: weightline-worker
    secrets: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY] # Keys of store.env that workers get.
    resources: {requests: {cpu: 250m, memory: 1Gi}} # The least, and all for your own commands.
    pod_spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
