# These values assume an EC2NodeClass with AL2023 and `instanceStorePolicy: RAID0`, and that Karpenter has an
# interruption queue.
operator:
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
              # Remove this line on EKS Auto Mode, which provisions no node for a pod that names this label.
              - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
agent:
  diskPath: /mnt/k8s-disks/0
  nodeSelector:
    # Name a NodePool whose instance types have instance storage.
    karpenter.sh/nodepool: streaming
