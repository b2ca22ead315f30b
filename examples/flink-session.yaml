# This Job starts a native session cluster and submits a Flink job to it. It replaces the Job in
# flink-job.yaml, and needs the other objects in that file. The profile label is in that file's ConfigMap, so
# the profile applies to every job in the session.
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
      initContainers:
        - &client
          name: start
          image: flink:2.3.0
          command: [kubernetes-session.sh, -Dkubernetes.namespace=$(NAMESPACE)]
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
      containers:
        - <<: *client
          name: submit
          command: [flink, run, --detached, --target, kubernetes-session, -Dkubernetes.namespace=$(NAMESPACE)]
          # Replace these with your job's jar and its arguments.
          args: [/opt/flink/usrlib/self-checking.jar, "16384", "16384", "64", "16"]
      volumes:
        - name: submission
          configMap: {name: orders-submission}
