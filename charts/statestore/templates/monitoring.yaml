{{- $monitoring := .Values.monitoring | default dict }}
apiVersion: v1
kind: Service
metadata:
  name: statestore-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "statestore.selectorLabels" "operator" | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: health}
{{- $labels := merge (include "statestore.labels" . | fromYaml) ($monitoring.labels | default dict) }}
{{- if $monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: statestore
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "statestore.selectorLabels" "metrics" | nindent 6 }}
  endpoints:
    # honorLabels keeps the job's namespace in the label `namespace`, instead of the operator's.
    - {port: metrics, interval: 30s, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: statestore
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: statestore-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml (merge (dict "grafana_dashboard" "1") $labels) | nindent 4 }}
data:
  statestore.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
