# This profile authenticates with IAM roles for service accounts (IRSA) instead of access keys. It restricts
# workers to nodes with instance storage, and sets a memory budget for RocksDB.
apiVersion: statestore.dev/v1alpha1
kind: StateStoreProfile
metadata:
  name: payments
spec:
  engine: Flink
  checkpoints:
    location: s3://state/payments
    serviceAccountName: flink
    region: eu-west-1
  volume:
    size: 200Gi
    localDisk: Required
    nodeSelector:
      karpenter.k8s.aws/instance-family: i4i
  memory:
    rocksdb: 2Gi
  rocksdb:
    # Replicas require incremental checkpoints. With them, no lifecycle rule of the bucket may expire
    # objects below checkpoints.location.
    incremental: true
  recovery:
    standbyNodes: 2
