# This is an unmodified Flink job in native application mode. It passes the `restricted` Pod Security
# Standard.
# One label, marked below, opts the job in to the profile in profile.yaml.
# The Secret s3-credentials must contain AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flink
---
# Flink's native Kubernetes integration needs these permissions. statestore needs no additional ones.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flink
rules:
  - apiGroups: ["", apps]
    resources: [pods, services, configmaps, deployments]
    verbs: [get, list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flink
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flink}
subjects:
  - {kind: ServiceAccount, name: flink}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-submission
data:
  config.yaml: |
    kubernetes.jobmanager.labels: statestore.dev/profile:orders   # This label opts the job in to statestore.
    kubernetes.cluster-id: orders
    kubernetes.container.image.ref: flink:2.3.0
    kubernetes.service-account: flink
    kubernetes.pod-template-file.default: /submission/pod.yaml
    jobmanager.memory.process.size: 1g
    taskmanager.memory.process.size: 2g
    parallelism.default: 2
    state.backend.type: rocksdb
    execution.checkpointing.dir: s3://state/orders
    execution.checkpointing.interval: 10s
    env.java.opts.all: --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/java.lang=ALL-UNNAMED
  log4j-console.properties: |
    rootLogger.level = INFO
    rootLogger.appenderRef.console.ref = console
    appender.console.name = console
    appender.console.type = CONSOLE
    appender.console.layout.type = PatternLayout
    appender.console.layout.pattern = %d{ISO8601} %p %c{1} %m%n
  pod.yaml: |
    apiVersion: v1
    kind: Pod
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
---
apiVersion: batch/v1
kind: Job
metadata:
  name: orders-submission
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: flink
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 9999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submit
          image: flink:2.3.0
          # On Flink 1.20, use `run-application` instead of `run`.
          command: [flink, run, --target, kubernetes-application, -Dkubernetes.namespace=$(NAMESPACE)]
          # Replace these with your job's jar and its arguments. The jar must be in the image.
          args: ["local:///opt/flink/usrlib/self-checking.jar", "16384", "16384", "64", "16"]
          env:
            - {name: FLINK_CONF_DIR, value: /submission}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          volumeMounts:
            - {name: submission, mountPath: /submission}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: submission
          configMap: {name: orders-submission}
