# The team's project, as the code location and every run pod see it, at /srv/weightline.
# A ConfigMap holds at most 1 MiB. For larger files, make the volumes `project` and `recipes` one
# ReadWriteMany claim, in both ../dagster.yaml and ../dagster/dagster.yaml.
# Each pod's .weightline/ goes with it, so TensorBoard's mirror needs a `folder` on a volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
generatorOptions: {disableNameSuffixHash: true}

configMapGenerator:
  - name: weightline-recipes
    files:
      - recipes/first.yaml
  - name: weightline-project
    files: [weightline.yaml] # List a DeepSpeed file here too.
    # Makes all pods one project to the store. Deployments that share a store need their own.
    # A clone acts as this project with `project: deployment` in its weightline.yaml.
    literals: [id=deployment]
