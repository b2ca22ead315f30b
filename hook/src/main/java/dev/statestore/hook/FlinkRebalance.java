package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callChain;
import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.loadEngineClass;
import static dev.statestore.hook.Reflection.loadFlinkClass;

import java.lang.reflect.InvocationTargetException;
import java.time.Duration;
import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;

/**
 * Restarts a job's tasks directly after a checkpoint, if its routes move a partition to a free slot. The restart
 * bypasses the restart strategy, so it can neither use up an attempt nor fail the job.
 */
final class FlinkRebalance {
    private static final long POLL_INTERVAL_MS = 500;
    private static final long RETRY_DELAY_MS = 10_000;
    private static final long TRIGGER_POLL_INTERVAL_MS = 20;
    /** A new worker offers its slots when it registers, and then needs this long for {@link FlinkWarmUp}. */
    private static final long WARM_UP_NS = 5_000_000_000L;

    private final FlinkJob job;
    /** The moves of the last restart. If Flink did not apply them, further restarts would not either. */
    private Map<String, String> attemptedMoves = Collections.emptyMap();
    /** True from the trigger of a checkpoint until another may be triggered. */
    private boolean isCheckpointPending;

    FlinkRebalance(FlinkJob job) {
        this.job = job;
    }

    /** Repeats until the job stops. */
    void pollJob() throws ReflectiveOperationException {
        job.scheduleAction(POLL_INTERVAL_MS, this::pollJob);
        Object graph = job.findRunningGraph();
        if (graph == null) {
            return;
        }
        job.takeover.endRestart();
        job.takeover.releaseFreeReserveSlots();
        if (!isCheckpointPending && System.nanoTime() - job.takeover.lastOfferNs >= WARM_UP_NS && needsRestart(graph)) {
            triggerCheckpoint(graph);
        }
    }

    private void triggerCheckpoint(Object graph) throws ReflectiveOperationException {
        Object type = loadEngineClass(graph, "org.apache.flink.core.execution.CheckpointType")
                .getField("CONFIGURED").get(null);
        CompletableFuture<?> checkpoint = (CompletableFuture<?>) callMethod(job.scheduler, "triggerCheckpoint", type);
        isCheckpointPending = true;
        checkpoint.whenComplete((result, failure) -> {
            job.scheduleAction(failure == null ? POLL_INTERVAL_MS : RETRY_DELAY_MS, () -> isCheckpointPending = false);
            if (failure == null) {
                job.scheduleAction(0, this::restartTasks);
            }
        });
    }

    private boolean needsRestart(Object graph) throws ReflectiveOperationException {
        // An error hides the routes, and a partition without a route would move to a worker that is not warm.
        if (job.getError() != null || job.listFreeSlots().isEmpty() || !isCheckpointingRegularly(graph)) {
            return false;
        }
        Map<String, String> moves = findMoves(graph);
        return !moves.isEmpty() && !moves.equals(attemptedMoves);
    }

    /** Maps the allocation of each partition that a restart would move to its new allocation. */
    private Map<String, String> findMoves(Object graph) throws ReflectiveOperationException {
        Map<String, String> moves = new HashMap<>();
        job.matchSlots(FlinkPartition.fromExecutionGraph(graph), job.listSlots(), worker -> false)
                .forEach((partition, slot) -> moves.put(partition.allocation, slot.allocation));
        moves.entrySet().removeIf(move -> move.getKey().equals(move.getValue()));
        return moves;
    }

    /** A restart would fail a savepoint. Flink stops its periodic checkpoints for a stop with a savepoint. */
    private static boolean isCheckpointingRegularly(Object graph) throws ReflectiveOperationException {
        Object coordinator = callMethod(graph, "getCheckpointCoordinator");
        if (coordinator == null || !(Boolean) callMethod(coordinator, "isPeriodicCheckpointingStarted")) {
            return false;
        }
        for (Object pending : ((Map<?, ?>) callMethod(coordinator, "getPendingCheckpoints")).values()) {
            if ((Boolean) callChain(pending, "getProps", "isSavepoint")) {
                return false;
            }
        }
        return true;
    }

    private void restartTasks() throws ReflectiveOperationException {
        Object graph = job.findRunningGraph();
        if (graph == null || !needsRestart(graph)) {
            return;
        } else if ((Boolean) callChain(graph, "getCheckpointCoordinator", "isTriggering")) {
            // This may be a savepoint that was queued behind the checkpoint.
            job.scheduleAction(TRIGGER_POLL_INTERVAL_MS, this::restartTasks);
            return;
        }
        attemptedMoves = findMoves(graph);
        try {
            if (job.isAdaptive) {
                restartAdaptiveScheduler(graph);
            } else {
                restartDefaultScheduler(graph);
            }
        } catch (InvocationTargetException rejection) {
            // The same moves are attempted again when the job's error expires.
            attemptedMoves = Collections.emptyMap();
            throw rejection;
        }
    }

    private void restartDefaultScheduler(Object graph) throws ReflectiveOperationException {
        Set<Object> subtasks = new HashSet<>();
        for (Object vertex : (Iterable<?>) callMethod(graph, "getAllExecutionVertices")) {
            subtasks.add(callMethod(vertex, "getID"));
        }
        Exception cause = new Exception("statestore restarted the tasks to move them out of reserve slots");
        cause.setStackTrace(new StackTraceElement[0]);
        Object result = callMethod(loadFlinkClass(graph, "executiongraph.failover.FailureHandlingResult"),
                "restartable", null, cause, System.currentTimeMillis(),
                CompletableFuture.completedFuture(Collections.emptyMap()), subtasks, 0L, true, true);
        callMethod(job.scheduler, "restartTasksWithDelay", result);
    }

    private void restartAdaptiveScheduler(Object graph) throws ReflectiveOperationException {
        Object state = getField(job.scheduler, "state");
        try {
            callMethod(state, "transitionToSubsequentState");
        } catch (NoSuchMethodException beforeFlink2) {
            callMethod(job.scheduler, "goToRestarting", graph, callMethod(state, "getExecutionGraphHandler"),
                    callMethod(state, "getOperatorCoordinatorHandler"), Duration.ZERO,
                    callMethod(state, "getFailures"));
        }
    }
}
