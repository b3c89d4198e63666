telemetry: {enabled: false}
nux: {enabled: false}
sensors: {use_threads: true}

storage:
  postgres:
    postgres_db:
      scheme: postgresql+psycopg2 # The driver that dagster-postgres brings is not SQLAlchemy's default.
      hostname: postgres
      db_name: dagster
      username: weightline
      password: {env: POSTGRES_PASSWORD}

# The webserver could not read a run pod's files. Workers' output is kept in the bucket, and
# is among a run's events at the Debug level. The stdout tab stays empty.
compute_logs: {module: dagster.core.storage.noop_compute_log_manager, class: NoOpComputeLogManager}

# Kubernetes does the queueing. A limit here would let long trainings hold back pruning.
concurrency:
  runs: {max_concurrent_runs: -1}

run_monitoring:
  enabled: true
  poll_interval_seconds: 30
  start_timeout_seconds: 900
  cancel_timeout_seconds: 660

# A run that loses its pod is run again, and attaches to its Job. Failed stages are not: the
# supervisor has already made whatever retries could help. After a kill without warning, the retry
# only watches for up to a minute. Terminate then stops nothing, but `weightline cancel` does.
run_retries:
  enabled: true
  max_retries: 20
  retry_on_asset_or_op_failure: false

run_launcher:
  module: dagster_k8s
  class: K8sRunLauncher
  config:
    job_namespace: {env: NAMESPACE}
    service_account_name: weightline
    dagster_home: /var/dagster
    instance_config_map: dagster-instance
    image_pull_policy: IfNotPresent
    # Or a run's tag dagster-k8s/config could set its pod's image, command and variables.
    only_allow_user_defined_k8s_config_fields: {}
    only_allow_user_defined_env_vars: []
    run_k8s_config:
      job_spec_config: {ttlSecondsAfterFinished: 3600}
      pod_spec_config:
        # After Terminate, the pod waits for the workers' save. Keep it above compute.grace_period,
        # which `weightline plan` shows, and below cancel_timeout_seconds.
        terminationGracePeriodSeconds: 600
        enableServiceLinks: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 65534
          runAsGroup: 65534
          seccompProfile: {type: RuntimeDefault}
        volumes:
          - {name: dagster-home, emptyDir: {}}
          - {name: project, configMap: {name: weightline-project}}
          - {name: recipes, configMap: {name: weightline-recipes}}
          - {name: state, emptyDir: {}}
      container_config:
        env:
          - name: POSTGRES_PASSWORD
            valueFrom: {secretKeyRef: {name: postgres, key: POSTGRES_PASSWORD}}
          - name: NAMESPACE
            valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        envFrom:
          - configMapRef: {name: weightline-env}
          - secretRef: {name: weightline}
        volumeMounts:
          - {name: dagster-home, mountPath: /var/dagster}
          - {name: project, mountPath: /srv/weightline}
          - {name: recipes, mountPath: /srv/weightline/recipes}
          - {name: state, mountPath: /srv/weightline/.weightline}
          - {name: project, mountPath: /srv/weightline/.weightline/id, subPath: id}
        resources: {requests: {cpu: 200m, memory: 1Gi}}
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
