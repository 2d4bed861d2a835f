apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lob-streamer
spec:
  # Set storageClassName to a file system with hard links and flock across nodes, such as NFSv4 or CephFS.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
