package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;

/** The slots that the routes select for a job under the default scheduler, as Flink's {@code AllocationID}s. */
final class FlinkSlotAssignment {
    final Map<Object, Object> allocationIdsBySubtask = new HashMap<>();
    final Set<Object> allocationIds = new HashSet<>();
    /** Whether no restart has begun under this JobManager. */
    final boolean isFirstDeployment;

    FlinkSlotAssignment(FlinkJob job) throws ReflectiveOperationException {
        isFirstDeployment = job.takeover.getPartitions().isEmpty();
        for (Map.Entry<FlinkPartition, FlinkSlot> match
                : job.matchSlots(job.takeover.getPartitions(), job.listSlots(), worker -> false).entrySet()) {
            Object allocationId = callMethod(match.getValue().info, "getAllocationId");
            allocationIds.add(allocationId);
            match.getKey().subtasks.forEach(subtask -> allocationIdsBySubtask.put(subtask, allocationId));
        }
    }
}
