# Only the operator has permissions. The chart grants nobody write access to profiles: a profile's follower
# Jobs can use any Secret in its namespace, so that access is equivalent to creating pods there.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: statestore-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: statestore-operator
  labels: {{- include "statestore.labels" . | nindent 4 }}
rules:
  - apiGroups: [statestore.dev]
    resources: [statestoreprofiles]
    verbs: [get, list, watch]
  - apiGroups: [statestore.dev]
    resources: [staterestores, statesnapshots]
    verbs: [list, watch, create, delete]
  - apiGroups: [statestore.dev]
    resources: [statestoreprofiles/status, staterestores/status, statesnapshots/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes, limitranges, resourcequotas]
    verbs: [list, watch]
  {{- if include "statestore.isAgentEnabled" . }}
  # Advertises each node's disk to the scheduler, as the resource statestore.dev/disk. Also labels the
  # nodes that placeholders avoid and, with Karpenter, those that workers avoid.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  # Deletes a worker that cannot start, that blocks another worker from starting, or that is about to fill a
  # shared disk. Also deletes a spare worker that is on the wrong node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # Evicts a job's workers from a terminating node.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # Reads a job's Flink configuration at admission, and writes each profile's templates.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  {{- if .Values.webhook.enabled }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [statestore-webhook]
    verbs: [get, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: statestore-operator
  labels: {{- include "statestore.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: statestore-operator}
subjects:
  - {kind: ServiceAccount, name: statestore-operator, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: statestore-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [statestore-operator], verbs: [get, patch]}
  # The uninstall Job first scales the operator to zero replicas.
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [statestore-operator], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: statestore-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: statestore-operator}
subjects:
  - {kind: ServiceAccount, name: statestore-operator, namespace: {{ .Release.Namespace }}}
---
# Some termination signals are events about nodes, which Kubernetes stores in the namespace `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: statestore-node-events
  namespace: default
  labels: {{- include "statestore.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: statestore-node-events
  namespace: default
  labels: {{- include "statestore.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: statestore-node-events}
subjects:
  - {kind: ServiceAccount, name: statestore-operator, namespace: {{ .Release.Namespace }}}
