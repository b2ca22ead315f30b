# This is the minimal profile for prefetching. It also names the Secret that is used to read the checkpoints.
apiVersion: statestore.dev/v1alpha1
kind: StateStoreProfile
metadata:
  name: orders
spec:
  engine: Flink
  checkpoints:
    location: s3://state/orders
    secretName: s3-credentials
  rocksdb:
    # Replicas require incremental checkpoints. With them, no lifecycle rule of the bucket may expire
    # objects below checkpoints.location.
    incremental: true
