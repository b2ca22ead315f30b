{{- if .Values.webhook.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: statestore-webhook
  labels: {{- include "statestore.labels" . | nindent 4 }}
  annotations:
    # Without this annotation, AKS edits the namespace selector, which then differs from the chart's.
    admissions.enforcer/disabled: "true"
webhooks:
  - name: pods.statestore.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A worker admitted without its profile recovers from the object store. A rejected worker does not
    # recover.
    failurePolicy: Ignore
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded
    # The operator writes caBundle.
    clientConfig:
      service: {name: statestore-webhook, namespace: {{ .Release.Namespace }}, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: statestore.dev/profile, operator: Exists}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ .Release.Namespace | quote }}]}
  # This webhook only validates. An invalid profile that bypasses it gets the condition Ready=False.
  - name: profiles.statestore.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: statestore-webhook, namespace: {{ .Release.Namespace }}, path: /profiles}
    rules:
      - {apiGroups: [statestore.dev], apiVersions: [v1alpha1], resources: [statestoreprofiles], operations: [CREATE, UPDATE]}
---
apiVersion: v1
kind: Service
metadata:
  name: statestore-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
spec:
  selector: {{- include "statestore.selectorLabels" "operator" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
# The Secret that holds the webhook's certificate is the only one that the operator can read.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: statestore-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [statestore-webhook], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: statestore-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: statestore-webhook}
subjects:
  - {kind: ServiceAccount, name: statestore-operator, namespace: {{ .Release.Namespace }}}
{{- end }}
