# This is an unmodified Spark streaming job in cluster mode. It passes the `restricted` Pod Security Standard.
# One label, marked below, opts the job in to the profile in spark-profile.yaml.
# The Secret s3-credentials must contain AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: spark
---
# Spark's Kubernetes integration needs these permissions. statestore needs no additional ones.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: spark
rules:
  - apiGroups: ["", networking.k8s.io]
    resources: [pods, services, configmaps, persistentvolumeclaims, networkpolicies]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: spark
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: spark}
subjects:
  - {kind: ServiceAccount, name: spark}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-submission
data:
  spark.properties: |
    # The label on the next line opts the job in to statestore.
    spark.kubernetes.driver.label.statestore.dev/profile orders
    spark.app.name orders
    spark.master k8s://https://kubernetes.default.svc
    spark.submit.deployMode cluster
    spark.kubernetes.submission.waitAppCompletion false
    spark.kubernetes.container.image spark:4.3.0
    spark.kubernetes.authenticate.driver.serviceAccountName spark
    spark.kubernetes.driver.podTemplateFile /submission/driver.yaml
    spark.kubernetes.executor.podTemplateFile /submission/executor.yaml
    spark.executor.instances 2
    spark.sql.shuffle.partitions 4
  driver.yaml: &pod |
    apiVersion: v1
    kind: Pod
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 185
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: spark
          envFrom:
            - secretRef: {name: s3-credentials}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  executor.yaml: *pod
---
apiVersion: batch/v1
kind: Job
metadata:
  name: orders-submission
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: spark
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 185
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submit
          # The image needs hadoop-aws and the AWS SDK for s3a://.
          image: spark:4.3.0
          command:
            - /opt/spark/bin/spark-submit
            - --properties-file=/submission/spark.properties
            - --conf=spark.kubernetes.namespace=$(NAMESPACE)
            - --class=SelfCheckingQuery
          # Replace these with your job's jar and its arguments. The jar must be in the image.
          args: ["local:///opt/spark/self-checking.jar", "s3a://state/orders/query", "16384", "16384", "64", "16"]
          env:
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
