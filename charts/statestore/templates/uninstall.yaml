# This Job fails while any pod of a streaming job uses an agent's volume. Otherwise it stops the followers.
apiVersion: batch/v1
kind: Job
metadata:
  name: statestore-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: statestore-operator
      {{- include "statestore.pullSecrets" . | nindent 6 }}
      nodeSelector: {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.operator.nodeSelector) | nindent 8 }}
      tolerations: {{- toYaml .Values.operator.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: uninstall
          image: {{ include "statestore.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [uninstall, --namespace={{ .Release.Namespace }}]
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
