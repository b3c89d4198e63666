# backup-pods.yaml adds what the two have in common. docs/deploy.md says how to use them.
# Backups lie under deployments/ID/postgres/ in the store, and pass through the node's disk.
# `--keep` counts only backups of the same databases. Those from before a lost volume or a restore
# stay until you delete them, so backups of empty databases never push out good ones.
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup, labels: {weightline/part: backup}}
spec:
  schedule: "17 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: 21600 # One that hangs would hold back all later ones.
      template:
        spec:
          initContainers:
            - name: dump
              image: postgres
              command:
                - sh
                - -ec
                - |
                  until pg_isready; do sleep 1; done
                  for name in dagster mlflow; do
                    pg_dump --format custom --file /dumps/$name.dump $name
                  done
                  # It differs once the volume or a database has been made anew.
                  psql --no-align --output /dumps/origin --dbname postgres --command "
                    SELECT system_identifier, oid FROM pg_control_system(), pg_database
                    WHERE datname IN ('dagster', 'mlflow') ORDER BY datname"
              env:
                - {name: PGHOST, value: postgres}
                - {name: PGUSER, value: weightline}
                - name: PGPASSWORD
                  valueFrom: {secretKeyRef: {name: postgres, key: POSTGRES_PASSWORD}}
              volumeMounts: [{name: dumps, mountPath: /dumps}]
              resources: {requests: {cpu: 100m, memory: 256Mi}}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          containers:
            - name: store
              image: weightline-orchestrator
              command: [python, -m, weightline_jobs.deployment, store-backup, /dumps, --keep=14]
              envFrom: [{configMapRef: {name: weightline-env}}, {secretRef: {name: weightline}}]
              volumeMounts: [{name: dumps, mountPath: /dumps}]
              resources: {requests: {cpu: 100m, memory: 256Mi}}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
# Only a template, for `kubectl create job --from`. The volume needs room for both the restored and
# the replaced databases, which stay until you drop them. If it takes long, see
# `kubectl -n weightline logs job/restore --all-containers`.
apiVersion: batch/v1
kind: CronJob
metadata: {name: restore, labels: {weightline/part: backup}}
spec:
  suspend: true
  schedule: "@yearly"
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          initContainers:
            - name: fetch
              image: weightline-orchestrator
              command: [python, -m, weightline_jobs.deployment, fetch-backup, $(BACKUP), /dumps]
              env: [{name: BACKUP, value: ""}]
              envFrom: [{configMapRef: {name: weightline-env}}, {secretRef: {name: weightline}}]
              volumeMounts: [{name: dumps, mountPath: /dumps}]
              resources: {requests: {cpu: 100m, memory: 256Mi}}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          containers:
            - name: restore
              image: postgres
              command:
                - sh
                - -ec
                - |
                  until pg_isready; do sleep 1; done
                  # Made aside, and swapped in one transaction, so that a failure changes nothing.
                  for name in dagster mlflow; do
                    dropdb --if-exists ${name}_restored
                    createdb ${name}_restored
                    pg_restore --single-transaction --dbname ${name}_restored /dumps/$name.dump
                    psql --dbname ${name}_restored --command ANALYZE
                  done
                  old=until_`date -u +%Y%m%d_%H%M%S`
                  psql --dbname postgres --command "
                    ALTER DATABASE dagster RENAME TO dagster_$old;
                    ALTER DATABASE mlflow RENAME TO mlflow_$old;
                    ALTER DATABASE dagster_restored RENAME TO dagster;
                    ALTER DATABASE mlflow_restored RENAME TO mlflow"
                  echo "Restored. The databases that were there are now dagster_$old and mlflow_$old."
              env:
                - {name: PGHOST, value: postgres}
                - {name: PGUSER, value: weightline}
                - name: PGPASSWORD
                  valueFrom: {secretKeyRef: {name: postgres, key: POSTGRES_PASSWORD}}
              volumeMounts: [{name: dumps, mountPath: /dumps}]
              resources: {requests: {cpu: 100m, memory: 256Mi}}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
