# Values for Dagster's own Helm chart. Merge them into yours: Helm replaces a list, so keep your
# other `deployments` beside this one. The release needs the Dagster version in constraints.txt.
# Set the images and the store below, and point `tracking` in base/project/weightline.yaml at your
# MLflow. Then make the objects that these values refer to. The chart's Role lacks only Services.
#
#   kubectl -n dagster apply -k k8s/base/project
#   kubectl -n dagster create secret generic weightline --from-env-file k8s/base/store.env
#   kubectl -n dagster create serviceaccount weightline-worker
#   kubectl -n dagster create role weightline --verb create,delete --resource services
#   kubectl -n dagster create rolebinding weightline --role weightline \
#     --serviceaccount dagster:CODE_LOCATIONS_ACCOUNT
#   helm upgrade dagster dagster/dagster -n dagster -f yours.yaml -f k8s/helm-values.yaml
#
# The values for retries, the run launcher, `dagsterHome` and the database's driver apply to the
# whole release. Its run launcher lets a run's tag `dagster-k8s/config` choose the pod's image and
# command, so put a login in front of that UI.
dagster-user-deployments:
  enabled: true
  deployments:
    - name: weightline
      image: {repository: registry.example/weightline-orchestrator, tag: 0.2.0, pullPolicy: IfNotPresent}
      codeServerArgs: [--module-name, weightline_jobs.definitions]
      port: 4000
      includeConfigInLaunchedRuns: {enabled: true} # Run pods get the variables and volumes below.
      env:
        WEIGHTLINE_PROJECT: /srv/weightline
        WEIGHTLINE_STORE: s3://YOUR_BUCKET/weightline
        WEIGHTLINE_WORKER_IMAGE: registry.example/weightline-worker:0.2.0
      envSecrets: [{name: weightline}]
      volumes:
        - {name: project, configMap: {name: weightline-project}}
        - {name: recipes, configMap: {name: weightline-recipes}}
        - {name: state, emptyDir: {}}
      volumeMounts:
        - {name: project, mountPath: /srv/weightline}
        - {name: recipes, mountPath: /srv/weightline/recipes}
        - {name: state, mountPath: /srv/weightline/.weightline}
        - {name: project, mountPath: /srv/weightline/.weightline/id, subPath: id}
      resources: {requests: {cpu: 200m, memory: 1Gi}}

global:
  dagsterHome: /tmp # The image's user can't write to the chart's default.

postgresql:
  postgresqlScheme: postgresql+psycopg2 # The image's SQLAlchemy would look for another driver.

runLauncher:
  type: K8sRunLauncher
  config:
    k8sRunLauncher:
      runK8sConfig:
        # After Terminate, the pod waits for the workers' save.
        podSpecConfig: {terminationGracePeriodSeconds: 600}

dagsterDaemon:
  runMonitoring: {enabled: true}
  runRetries: {enabled: true, maxRetries: 20, retryOnAssetOrOpFailure: false}
  sensors: {useThreads: true}
