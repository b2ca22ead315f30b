{{- /* After an upgrade with --reuse-values, operator.replicas may be missing. */}}
{{- $replicas := int (dig "replicas" 2 .Values.operator) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: statestore-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "statestore.selectorLabels" "operator" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "statestore.selectorLabels" "operator" | nindent 8 }}
    spec:
      serviceAccountName: statestore-operator
      {{- include "statestore.pullSecrets" . | nindent 6 }}
      priorityClassName: {{ .Values.operator.priorityClassName | quote }}
      nodeSelector: {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.operator.nodeSelector) | nindent 8 }}
      affinity: {{- toYaml .Values.operator.affinity | nindent 8 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "statestore.selectorLabels" "operator" | nindent 14 }}
      tolerations:
        # Evicts the pod from a failed node after 30 seconds, instead of the default 5 minutes.
        {{- range list "not-ready" "unreachable" }}
        - {key: node.kubernetes.io/{{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- end }}
        {{- with .Values.operator.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "statestore.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            - {{ printf "--image=%s" (include "statestore.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- $signals := mergeOverwrite (.Files.Get "signals.yaml" | fromYaml) (.Values.signals | default dict) }}
            {{- range $name, $signal := $signals }}
            {{- if or (not $signal.severity) (ne 1 (len (pick $signal "taint" "label" "condition" "event"))) }}
            {{- fail (printf "signals.%s needs a severity, and one of taint, label, condition and event" $name) }}
            {{- end }}
            {{- end }}
            - {{ printf "--signals=%s" (toJson $signals) | replace "$" "$$" | quote }}
            {{- if .Values.webhook.enabled }}
            - --webhook=statestore-webhook
            {{- end }}
            {{- if include "statestore.arePlaceholdersEnabled" . }}
            - --placeholder-priority-class=statestore-placeholder
            {{- end }}
            {{- if not (include "statestore.isAgentEnabled" .) }}
            - --empty-dir
            {{- end }}
            {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
            - --cluster-assigns-selinux-level
            {{- end }}
            {{- range $key, $value := .Values.agent.nodeSelector }}
            - {{ printf "--agent-node-label=%s=%s" $key $value | quote }}
            {{- end }}
          env:
            - {name: RUST_LOG, value: {{ .Values.logLevel | quote }}}
            # The operator makes many small allocations, for which glibc needs more time and memory than
            # jemalloc.
            - {name: LD_PRELOAD, value: /usr/lib/statestore/libjemalloc.so.2}
            - {name: MALLOC_CONF, value: "narenas:1,background_thread:true,dirty_decay_ms:1000"}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          # The API server still sends admission requests to a pod for a short time after it starts to
          # terminate.
          lifecycle:
            preStop:
              sleep: {seconds: 2}
          ports:
            - {name: health, containerPort: 8080}
            - {name: webhook, containerPort: 9443}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          readinessProbe:
            {{- if .Values.webhook.enabled }}
            httpGet: {path: /healthz, port: webhook, scheme: HTTPS}
            {{- else }}
            httpGet: {path: /healthz, port: health}
            {{- end }}
            periodSeconds: 3
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# The replica that holds this Lease is the leader and reconciles resources. Every replica serves the webhook.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: statestore-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
{{- if gt $replicas 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: statestore-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "statestore.selectorLabels" "operator" | nindent 6 }}
{{- end }}
