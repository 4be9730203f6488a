# Run folders and the model cache. The storage class must offer ReadWriteMany and file locks, as NFS 4 and CephFS do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: rlsys-shared}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 2Ti}}
