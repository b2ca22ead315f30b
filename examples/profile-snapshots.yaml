# This profile takes a snapshot every six hours and retains the last 28, which cover one week.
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
  snapshots:
    location: s3://backups/orders
    schedule: "0 */6 * * *"
    timeZone: Europe/Berlin
    retention:
      count: 28
