# Every pod mounts this, so a new engine finds weights, compiled kernels and tuned tiles ready.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dovetail-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
