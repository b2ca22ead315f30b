# These values assume a GKE Standard node pool that was created with --ephemeral-storage-local-ssd. GKE
# Autopilot does not allow the privileged agent.
operator:
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: cloud.google.com/gke-spot, operator: DoesNotExist}
              - {key: cloud.google.com/gke-preemptible, operator: DoesNotExist}
agent:
  diskPath: /mnt/stateful_partition/kube-ephemeral-ssd
  nodeSelector:
    cloud.google.com/gke-ephemeral-storage-local-ssd: "true"
