# This is a shortened TaskManager pod as Flink's native Kubernetes integration creates it. To see how a
# profile changes the pod, run:
#   statestore render --profile examples/profile.yaml --pod examples/taskmanager-pod.yaml
apiVersion: v1
kind: Pod
metadata:
  name: orders-taskmanager-1-1
  labels:
    app: orders
    component: taskmanager
    type: flink-native-kubernetes
    statestore.dev/profile: orders
spec:
  restartPolicy: Never
  containers:
    - name: flink-main-container
      image: flink:2.3.0
      command: [/docker-entrypoint.sh]
      args:
        - bash
        - -c
        - kubernetes-taskmanager.sh -Dtaskmanager.resource-id='orders-taskmanager-1-1' -D taskmanager.memory.managed.size=665719939b
      env:
        - {name: JAVA_TOOL_OPTIONS, value: -XX:+ExitOnOutOfMemoryError}
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {memory: 2Gi}
