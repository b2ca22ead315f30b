{{- if include "statestore.arePlaceholdersEnabled" . }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: statestore-placeholder
  labels: {{- include "statestore.labels" . | nindent 4 }}
# A pod with the default priority of 0 preempts a placeholder. Below -10, the cluster autoscaler would add no
# node for it.
value: -5
preemptionPolicy: Never
description: Reserves the capacity of one worker on a node that holds replicas of a streaming job's state.
{{- end }}
