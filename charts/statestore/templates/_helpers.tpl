{{/* Objects have fixed names: the CSI driver's name is fixed, so a cluster can have only one installation. */}}

{{/* The argument is the component's name. The operator selects the agent pods by these labels. */}}
{{- define "statestore.selectorLabels" -}}
app.kubernetes.io/name: statestore
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "statestore.labels" -}}
app.kubernetes.io/name: statestore
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "statestore.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "statestore.pullSecrets" -}}
imagePullSecrets:
{{- range .Values.image.pullSecrets }}
  - name: {{ . | quote }}
{{- else }} []
{{- end }}
{{- end }}

{{/* Renders "true" or an empty string. After an upgrade with --reuse-values, agent.enabled may be missing. */}}
{{- define "statestore.isAgentEnabled" -}}
{{ if dig "enabled" true .Values.agent }}true{{ end }}
{{- end }}

{{/* Renders "true" or an empty string. Without agents, there are no replicas to hold a node for. */}}
{{- define "statestore.arePlaceholdersEnabled" -}}
{{ if and (include "statestore.isAgentEnabled" .) (dig "enabled" true (.Values.placeholders | default dict)) }}true{{ end }}
{{- end }}
