# This is the profile for the job in spark-job.yaml.
apiVersion: statestore.dev/v1alpha1
kind: StateStoreProfile
metadata:
  name: orders
spec:
  engine: Spark
  checkpoints:
    location: s3://state/orders
    secretName: s3-credentials
  memory:
    rocksdb: 512Mi
