image:
  # Build the image from the Dockerfile and push it to your registry. Follower Jobs run this image in each
  # job's namespace, and pull it with the workers' pull secrets.
  repository: statestore
  # An empty tag selects the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of the image pull Secrets for the operator and the agents, in the release's namespace.
  pullSecrets: []

# A log filter in RUST_LOG syntax, such as "warn,statestore=debug".
logLevel: warn,statestore=info

crds:
  # Installs the CRDs. Helm upgrades them with the release, and keeps them when the release is uninstalled.
  install: true

operator:
  # Only the leader reconciles resources. Every replica serves the webhook.
  replicas: 2
  # Schedule the operator on nodes that are not spot nodes. While it is down, new pods are admitted without
  # their profile.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
    limits:
      memory: 1Gi

# Termination signals to add to the chart's signals.yaml, or overrides of its entries. For example:
#   custom-notice: {severity: Imminent, taint: example.com/reclaiming, noticeSeconds: 60}
#   shutdown: {noticeSeconds: 90}
#   cordon: {disabled: true}
signals: {}

webhook:
  # If the webhook is disabled, each job must use the pod template and settings in its profile's ConfigMap.
  enabled: true

agent:
  # If the agent is disabled, no container is privileged and workers get an emptyDir volume. Prefetching,
  # jemalloc and memory and disk measurements are then unavailable.
  enabled: true
  # The mount point of the local disk on each node. Do not name a directory below the mount point. The agent
  # writes only to the subdirectory `statestore`, and never formats or mounts a disk.
  diskPath: /mnt/nvme
  kubeletPath: /var/lib/kubelet
  # Selects the nodes that run an agent. Workers are restricted to the same nodes.
  nodeSelector: {}
  # How long a node retains a job's cache after the job's follower on that node has stopped.
  cacheRetentionSeconds: 600
  priorityClassName: system-node-critical
  # Creates a NetworkPolicy that allows only the operator to connect to the agents.
  networkPolicy: true
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
    limits:
      memory: 256Mi

placeholders:
  # A job that needs an empty node for its replicas gets a low-priority pod there, which requests a whole worker's
  # CPU and memory. An autoscaler adds a node for that pod. If this is disabled, a job uses only the empty nodes
  # that exist, and other pods can fill them.
  enabled: true

monitoring:
  # Creates a ServiceMonitor, and a PrometheusRule from alerts.yaml. Both require the Prometheus operator's
  # CRDs.
  prometheusOperator: false
  # Creates a ConfigMap from dashboard.json, with the label that Grafana's sidecar selects.
  dashboard: false
  # Additional labels for these three objects, such as the labels that your Prometheus selects.
  labels: {}
