# What the two CronJobs in backup.yaml have in common.
apiVersion: batch/v1
kind: CronJob
metadata: {name: any}
spec:
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: weightline-worker
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            seccompProfile: {type: RuntimeDefault}
          volumes: [{name: dumps, emptyDir: {}}]
