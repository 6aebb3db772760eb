# A filesystem that pods on many workers write to. The chart needs driver.spec.pnfs.enablePNFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: uploads}
spec:
  storageClassName: simplyblock-varve-main
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
