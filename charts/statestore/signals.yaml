# The signals that a node is terminating. The Helm value `signals` adds entries and overrides these ones. See
# docs/preemption.md.
cordon: {severity: Advisory, taint: node.kubernetes.io/unschedulable}
not-ready: {severity: Gone, condition: Ready, value: "False"}
unreachable: {severity: Gone, condition: Ready, value: Unknown}
out-of-service: {severity: Gone, taint: node.kubernetes.io/out-of-service}
# Graceful node shutdown. GKE also terminates a spot node this way.
shutdown: {severity: Imminent, condition: Ready, value: "False", message: node is shutting down, noticeSeconds: 15}

aws-spot: {severity: Imminent, taint: aws-node-termination-handler/spot-itn, noticeSeconds: 120}
aws-lifecycle: {severity: Imminent, taint: aws-node-termination-handler/asg-lifecycle-termination}
aws-maintenance: {severity: Imminent, taint: aws-node-termination-handler/scheduled-maintenance}
aws-rebalance: {severity: Advisory, taint: aws-node-termination-handler/rebalance-recommendation}
aws-spot-event: {severity: Imminent, event: SpotInterruption, noticeSeconds: 120}
aws-rebalance-event: {severity: Advisory, event: RebalanceRecommendation}

# Karpenter removes its taint if no replacement node starts. The disruption is final only when Karpenter
# deletes the node.
karpenter-disruption: {severity: Advisory, taint: karpenter.sh/disrupted}
karpenter-disruption-v1beta1: {severity: Advisory, taint: karpenter.sh/disruption}
karpenter-spot: {severity: Imminent, event: SpotInterrupted, noticeSeconds: 120}
karpenter-stopping: {severity: Imminent, event: InstanceStopping}
karpenter-terminating: {severity: Imminent, event: InstanceTerminating}
karpenter-rebalance: {severity: Advisory, event: SpotRebalanceRecommendation}

autoscaler-candidate: {severity: Advisory, taint: DeletionCandidateOfClusterAutoscaler}
autoscaler-deletion: {severity: Imminent, taint: ToBeDeletedByClusterAutoscaler, noticeSeconds: 10}

gke-termination: {severity: Imminent, taint: cloud.google.com/impending-node-termination}
gke-maintenance: {severity: Advisory, label: cloud.google.com/active-node-maintenance, value: ONGOING}

aks-preemption: {severity: Imminent, condition: PreemptionScheduled}
aks-rebalance: {severity: Advisory, condition: PreemptionScheduled, message: SpotRebalanceRecommendation}
aks-preempt: {severity: Imminent, condition: PreemptScheduled}
aks-preempt-event: {severity: Imminent, event: PreemptScheduled}
# AKS also sets this condition when it freezes the VM for a few seconds.
aks-vm-event: {severity: Advisory, condition: VMEventScheduled}
aks-vm-preempt: {severity: Imminent, condition: VMEventScheduled, message: Preempt}
aks-remediation: {severity: Advisory, taint: remediator.kubernetes.azure.com/unschedulable}
