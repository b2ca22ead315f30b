# This query runs under the Apache Spark operator. It needs the service account from spark-job.yaml.
apiVersion: spark.apache.org/v1
kind: SparkApplication
metadata:
  name: orders
spec:
  runtimeVersions: {sparkVersion: 4.3.0}
  mainClass: SelfCheckingQuery
  jars: local:///opt/spark/self-checking.jar
  driverArgs: ["s3a://state/orders/query", "16384", "16384", "64", "16"]
  sparkConf:
    spark.kubernetes.driver.label.statestore.dev/profile: orders   # This label opts the job in to statestore.
    spark.kubernetes.container.image: spark:4.3.0
    spark.kubernetes.authenticate.driver.serviceAccountName: spark
    spark.executor.instances: "2"
    spark.executor.memory: 2g
  applicationTolerations:
    restartConfig: {restartPolicy: Always}
