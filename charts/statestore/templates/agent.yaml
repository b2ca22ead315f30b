{{- if include "statestore.isAgentEnabled" . }}
{{- $kubeletPath := clean .Values.agent.kubeletPath }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: statestore.dev
  labels: {{- include "statestore.labels" . | nindent 4 }}
spec:
  attachRequired: false
  # The kubelet then passes the pod's namespace to the driver, so that a pod cannot claim another namespace.
  podInfoOnMount: true
  volumeLifecycleModes: [Ephemeral]
  # With any other policy, the kubelet would change the group of every cached file each time a pod starts.
  fsGroupPolicy: None
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: statestore-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "statestore.selectorLabels" "agent" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "statestore.selectorLabels" "agent" | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "statestore.pullSecrets" . | nindent 6 }}
      priorityClassName: {{ .Values.agent.priorityClassName | quote }}
      nodeSelector: {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector) | nindent 8 }}
      # Pods on a draining node need the agent in order to unmount.
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: {{ include "statestore.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --disk=/disk
            - {{ printf "--kubelet=%s" $kubeletPath | quote }}
            - --cache-retention-seconds={{ int .Values.agent.cacheRetentionSeconds }}
          env:
            - {name: RUST_LOG, value: {{ .Values.logLevel | quote }}}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
          ports:
            - {name: report, containerPort: 9750}
          livenessProbe:
            httpGet: {path: /healthz, port: report}
            timeoutSeconds: 5
          # The agent is ready, and serves its report, only after the kubelet has registered the CSI driver.
          readinessProbe:
            httpGet: {path: /readyz, port: report}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          # Bidirectional mount propagation is allowed only in a privileged container.
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: disk, mountPath: /disk}
            - {name: cgroups, mountPath: /cgroups, readOnly: true}
            - {name: pods, mountPath: {{ printf "%s/pods" $kubeletPath | quote }}, mountPropagation: Bidirectional}
            - {name: plugins, mountPath: {{ printf "%s/plugins_registry" $kubeletPath | quote }}}
      volumes:
        - name: disk
          hostPath: {path: {{ clean .Values.agent.diskPath | quote }}, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: pods
          hostPath: {path: {{ printf "%s/pods" $kubeletPath | quote }}, type: Directory}
        - name: plugins
          hostPath: {path: {{ printf "%s/plugins_registry" $kubeletPath | quote }}, type: Directory}
{{- if hasPrefix "system-" .Values.agent.priorityClassName }}
---
# GKE admits a pod with a system priority class only in a namespace that has a quota for that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: statestore-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.agent.priorityClassName | quote }}]}
{{- end }}
{{- if .Values.agent.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: statestore-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "statestore.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "statestore.selectorLabels" "agent" | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "statestore.selectorLabels" "operator" | nindent 14 }}
{{- end }}
{{- end }}
