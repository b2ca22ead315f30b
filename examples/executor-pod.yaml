# This is an executor pod as a Spark driver creates it. To see how a profile changes the pod, run:
#   statestore render --profile examples/spark-profile.yaml --pod examples/executor-pod.yaml
apiVersion: v1
kind: Pod
metadata:
  name: orders-5c1f3a9b27d04e68-exec-1
  labels:
    spark-role: executor
    spark-app-name: orders
    spark-exec-id: "1"
    spark-version: 4.3.0
    statestore.dev/profile: orders
spec:
  containers:
    - name: spark-kubernetes-executor
      image: spark:4.3.0
      args: [executor]
      env:
        - {name: SPARK_EXECUTOR_MEMORY, value: 2048m}
        - {name: SPARK_LOCAL_DIRS, value: /var/data/spark-1}
      resources:
        requests: {cpu: "1", memory: 2432Mi}
        limits: {memory: 2432Mi}
      volumeMounts:
        - {name: spark-local-dir-1, mountPath: /var/data/spark-1}
  volumes:
    - name: spark-local-dir-1
      emptyDir: {}
