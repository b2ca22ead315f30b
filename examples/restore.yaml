# This resource prepares a Flink job to start from a snapshot. For a Spark job, also set checkpointLocation
# and acceptRewind, and set fileSinks if the query writes files.
apiVersion: statestore.dev/v1alpha1
kind: StateRestore
metadata:
  name: roll-back
spec:
  profile: orders
  job: orders
  snapshot:
    name: before-release
