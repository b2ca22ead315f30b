# This job runs under the Apache Flink Kubernetes operator. It needs the service account from flink-job.yaml,
# or the one that the Flink operator creates.
# For a session cluster, omit `job`. The same label also works with `mode: standalone`.
apiVersion: flink.apache.org/v1beta1
kind: FlinkDeployment
metadata:
  name: orders
spec:
  image: flink:1.20.5
  flinkVersion: v1_20
  serviceAccount: flink
  flinkConfiguration:
    state.backend.type: rocksdb
    state.checkpoints.dir: s3://state/orders
    state.savepoints.dir: s3://state/orders/savepoints
    execution.checkpointing.interval: 10s
    env.java.opts.all: --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/java.lang=ALL-UNNAMED
  podTemplate:
    metadata:
      labels:
        statestore.dev/profile: orders   # This label opts the job in to statestore.
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 9999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flink-main-container
          envFrom:
            - secretRef: {name: s3-credentials}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  jobManager:
    resource: {memory: 1024m, cpu: 1}
  taskManager:
    resource: {memory: 2048m, cpu: 1}
  job:
    jarURI: local:///opt/flink/usrlib/self-checking.jar
    args: ["16384", "16384", "64", "16"]
    parallelism: 2
    upgradeMode: savepoint
