# AKS does not mount NVMe disks. Configure each node of the pool to run ../prepare-nvme.sh at boot.
operator:
  nodeSelector:
    kubernetes.azure.com/mode: system
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
agent:
  diskPath: /mnt/nvme
  nodeSelector:
    kubernetes.azure.com/agentpool: streaming
