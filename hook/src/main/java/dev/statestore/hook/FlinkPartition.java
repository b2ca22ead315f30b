package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callChain;
import static dev.statestore.hook.Reflection.callMethod;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/** The subtasks of a Flink job that share a slot. */
final class FlinkPartition {
    private static final List<String> DEPLOYED_STATES = Arrays.asList("DEPLOYING", "INITIALIZING", "RUNNING");
    private static final List<String> STOPPED_STATES = Arrays.asList("CANCELING", "CANCELED", "FAILED");

    /** Flink's {@code ExecutionVertexID} of each subtask. */
    final List<Object> subtasks = new ArrayList<>();
    /** The id of the slot that the subtasks last ran in, and its TaskManager. Null if they have not run. */
    final String allocation;
    final String worker;
    /** Whether a subtask keeps running during a region failover, so that the partition cannot leave its slot. */
    boolean isPinned;
    /** The highest attempt number of the subtasks that are being restarted, or -1. */
    int failedAttempt = -1;

    FlinkPartition(String allocation, String worker) {
        this.allocation = allocation;
        this.worker = worker;
    }

    /** Groups the unfinished subtasks of {@code executionGraph} by the slot that they last ran in. */
    static List<FlinkPartition> fromExecutionGraph(Object executionGraph) throws ReflectiveOperationException {
        return groupSubtasks(executionGraph, false);
    }

    /** Like {@link #fromExecutionGraph}, and also sets {@link #isPinned} and {@link #failedAttempt}. */
    static List<FlinkPartition> fromRestartingGraph(Object executionGraph) throws ReflectiveOperationException {
        return groupSubtasks(executionGraph, true);
    }

    private static List<FlinkPartition> groupSubtasks(Object executionGraph, boolean isRestarting)
            throws ReflectiveOperationException {
        Map<Object, FlinkPartition> partitions = new LinkedHashMap<>();
        for (Object vertex : (Iterable<?>) callMethod(executionGraph, "getAllExecutionVertices")) {
            Object allocationId = ((Optional<?>) callMethod(vertex, "findLastAllocation")).orElse(null);
            String state = callMethod(vertex, "getExecutionState").toString();
            if (allocationId == null || state.equals("FINISHED")) {
                continue;
            }
            if (!partitions.containsKey(allocationId)) {
                Object location = ((Optional<?>) callMethod(vertex, "findLastLocation")).get();
                String worker = callMethod(location, "getResourceID").toString();
                partitions.put(allocationId, new FlinkPartition(allocationId.toString(), worker));
            }
            FlinkPartition partition = partitions.get(allocationId);
            partition.subtasks.add(callMethod(vertex, "getID"));
            if (isRestarting && STOPPED_STATES.contains(state)) {
                int attempt = (Integer) callChain(vertex, "getCurrentExecutionAttempt", "getAttemptNumber");
                partition.failedAttempt = Math.max(partition.failedAttempt, attempt);
            } else if (isRestarting && DEPLOYED_STATES.contains(state)) {
                partition.isPinned = true;
            }
        }
        return new ArrayList<>(partitions.values());
    }
}
