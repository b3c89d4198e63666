apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: mlflow}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
