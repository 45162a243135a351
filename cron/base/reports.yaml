# Keeps the reports after their pods are gone.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trueup-reports
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
