# This query runs under the Kubeflow Spark operator. It passes the `restricted` Pod Security Standard.
# It needs the service account from spark-job.yaml, and the Secret that is described there.
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: orders
spec:
  type: Java
  mode: cluster
  sparkVersion: 4.3.0
  image: spark:4.3.0
  mainApplicationFile: local:///opt/spark/self-checking.jar
  mainClass: SelfCheckingQuery
  arguments: ["s3a://state/orders/query", "16384", "16384", "64", "16"]
  restartPolicy: {type: Always}
  driver:
    labels:
      statestore.dev/profile: orders   # This label opts the job in to statestore.
    serviceAccount: spark
    memory: 1g
    envFrom: &keys
      - secretRef: {name: s3-credentials}
    securityContext: &restricted
      runAsNonRoot: true
      runAsUser: 185
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
  executor:
    instances: 2
    memory: 2g
    envFrom: *keys
    securityContext: *restricted
