# The whole platform, for a bucket of your own. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: weightline

images:
  - {name: weightline-orchestrator, newName: registry.example/weightline-orchestrator, newTag: 0.2.0}
  - {name: weightline-worker, newName: registry.example/weightline-worker, newTag: 0.2.0}
  - {name: postgres, newTag: 15-bookworm}

resources:
  - namespace.yaml
  - rbac.yaml
  - postgres.yaml
  - backup.yaml
  - mlflow.yaml
  - mlflow-files.yaml
  - dagster.yaml
  - project

# Take it out for a new deployment, or once it has moved the files of 0.1.0. See CHANGELOG.md.
components: [mlflow-volume]

# Run pods ask for most of these by name, so those names carry no hash. After changing a variable
# or a secret, apply, and then run `kubectl -n weightline rollout restart deploy/code`.
configMapGenerator:
  - name: weightline-env
    options: {disableNameSuffixHash: true}
    literals:
      # MLflow and the backups find the bucket by these variables, and not by `storage_options`.
      - WEIGHTLINE_STORE=s3://YOUR_BUCKET/weightline
      - AWS_DEFAULT_REGION=us-east-1
      # Where a browser finds MLflow: at the end of `kubectl port-forward`.
      - WEIGHTLINE_MLFLOW_URL=http://127.0.0.1:5000
      - WEIGHTLINE_PROJECT=/srv/weightline
      # Pods send MLflow's large files to the bucket itself, and not through its servers.
      # On GCS, signing their URLs needs a service account's key. Without one, remove this line.
      - MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD=true
      - DEPLOYMENT_ID=filled-in-below
      # `images` fills in these two.
      - DAGSTER_CURRENT_IMAGE=weightline-orchestrator
      - WEIGHTLINE_WORKER_IMAGE=weightline-worker
  - name: dagster-instance
    files: [dagster/dagster.yaml, dagster/workspace.yaml]

# You write these two files, and git ignores them. Without them nothing is applied.
# Every key of store.env, such as HF_TOKEN, reaches the code location and run pods. Workers get
# those that `secrets` names in project/weightline.yaml. For a cloud identity, leave store.env empty,
# remove `secrets`, and grant the bucket to the service accounts weightline and weightline-worker.
secretGenerator:
  - {name: postgres, envs: [postgres.env], options: {disableNameSuffixHash: true}}
  - {name: weightline, envs: [store.env], options: {disableNameSuffixHash: true}}

configurations: [image-fields.yaml]

replacements:
  - source: {kind: ConfigMap, name: weightline-project, fieldPath: data.id}
    targets: [{select: {kind: ConfigMap, name: weightline-env}, fieldPaths: [data.DEPLOYMENT_ID]}]

patches:
  - {path: backup-pods.yaml, target: {kind: CronJob, labelSelector: weightline/part=backup}}
  - {path: dagster-pods.yaml, target: {kind: Deployment, labelSelector: weightline/part=dagster}}
