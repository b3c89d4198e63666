# The volume on which 0.1.0 kept MLflow's files. They move to the bucket before the server starts.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches: [{path: move.yaml}]
