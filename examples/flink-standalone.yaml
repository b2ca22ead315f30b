# This is a standalone Flink application with its TaskManagers in a StatefulSet. A Deployment also works.
# The JobManager and the TaskManagers must have the profile label and the same `app` label.
# For a session cluster, set the JobManager's `args` to `[jobmanager]`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-config
data:
  config.yaml: |
    jobmanager.rpc.address: orders-jobmanager
    blob.server.port: 6124
    jobmanager.memory.process.size: 1g
    taskmanager.memory.process.size: 2g
    parallelism.default: 2
    state.backend.type: rocksdb
    execution.checkpointing.dir: s3://state/orders
    execution.checkpointing.interval: 10s
    env.java.opts.all: --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/java.lang=ALL-UNNAMED
---
apiVersion: v1
kind: Service
metadata:
  name: orders-jobmanager
spec:
  selector: {app: orders, component: jobmanager}
  ports:
    - {name: rpc, port: 6123}
    - {name: blob, port: 6124}
    - {name: rest, port: 8081}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-jobmanager
spec:
  selector:
    matchLabels: {app: orders, component: jobmanager}
  template:
    metadata:
      labels: {app: orders, component: jobmanager, statestore.dev/profile: orders}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 9999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flink
          image: flink:2.3.0
          args: [standalone-job, --job-classname, SelfChecking, "16384", "16384", "64", "16"]
          envFrom:
            - secretRef: {name: s3-credentials}
          resources:
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: config, mountPath: /opt/flink/conf}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: orders-config}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: orders-taskmanager
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: orders, component: taskmanager}
  template:
    metadata:
      labels: {app: orders, component: taskmanager, statestore.dev/profile: orders}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 9999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flink
          image: flink:2.3.0
          args: [taskmanager]
          envFrom:
            - secretRef: {name: s3-credentials}
          resources:
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: config, mountPath: /opt/flink/conf}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: orders-config}
