package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;

/** While a job restarts, requests a slot for each lost partition on a worker of its route. */
final class FlinkTakeover {
    /** After this long, the restart continues without the missing slots, and Flink finds others. */
    private static final long SLOT_TIMEOUT_MS = 3_000;
    /** A reserve slot has less memory than a regular one, which may be the cause of repeated failures. */
    private static final int MAX_FAILURES_WITHOUT_CHECKPOINT = 2;
    private static final long SUSPENSION_NS = TimeUnit.MINUTES.toNanos(10);

    private final FlinkJob job;
    /** The graph from which {@link #partitions} must be read again, or null. */
    private Object restartingGraph;
    private List<FlinkPartition> partitions = Collections.emptyList();
    /** Whether the slot pool has ever had a reserve slot. */
    boolean hasUsedReserveSlots;
    long lastOfferNs = System.nanoTime();
    /** By worker, the number of slots that the pool will have once all requests are answered. */
    private final Map<String, Integer> expectedSlotCounts = new HashMap<>();
    /** The workers that are lost or have rejected a request. */
    private final Set<String> fullWorkers = new HashSet<>();
    private CompletableFuture<Void> slotsReady = CompletableFuture.completedFuture(null);
    private boolean isRestarting;
    private boolean isCheckScheduled;
    private boolean hasPendingRequests;
    private boolean hasUncountedFailure;
    private Object lastRestoredCheckpoint;
    /** By a partition's first subtask, its first attempt that failed since the last checkpoint or worker loss. */
    private final Map<Object, Integer> firstFailedAttempts = new HashMap<>();
    private long suspendedUntilNs = System.nanoTime();

    FlinkTakeover(FlinkJob job) {
        this.job = job;
    }

    boolean isSuspended() {
        return System.nanoTime() - suspendedUntilNs < 0;
    }

    /** Returns the job's partitions when its last restart began. */
    List<FlinkPartition> getPartitions() throws ReflectiveOperationException {
        if (restartingGraph != null) {
            partitions = FlinkPartition.fromRestartingGraph(restartingGraph);
            restartingGraph = null;
        }
        return partitions;
    }

    /**
     * Called when tasks of {@code executionGraph} are being cancelled, once for each failed region. The requests
     * overlap the cancellation.
     */
    void beginRestart(Object executionGraph) {
        restartingGraph = executionGraph;
        isRestarting = true;
        hasUncountedFailure = true;
        scheduleSlotCheck();
    }

    /** Called when the job runs again. */
    void endRestart() {
        isRestarting = false;
        expectedSlotCounts.clear();
        fullWorkers.clear();
    }

    /** Called when the tasks are cancelled. The result completes once the slots are in the pool, or at the timeout. */
    CompletableFuture<Void> awaitSlots() throws ReflectiveOperationException {
        if (hasUncountedFailure) {
            hasUncountedFailure = false;
            countFailures();
        }
        if (isSuspended()) {
            // The check releases the reserve slots of the cancelled tasks.
            scheduleSlotCheck();
        }
        if (slotsReady.isDone() && (isCheckScheduled || hasPendingRequests)) {
            CompletableFuture<Void> future = new CompletableFuture<>();
            slotsReady = future;
            job.scheduleAction(SLOT_TIMEOUT_MS, () -> future.complete(null));
        }
        return slotsReady;
    }

    /** Called when a worker offers a slot. */
    void onSlotOffered() {
        lastOfferNs = System.nanoTime();
        if (isRestarting && hasPendingRequests) {
            scheduleSlotCheck();
        }
    }

    /** Called before the pool removes a worker's slots. If its tasks are already cancelled, no failure follows. */
    void onWorkerLost() {
        if (isRestarting) {
            scheduleSlotCheck();
        }
    }

    /** Returns the free reserve slots to their workers. */
    void releaseFreeReserveSlots() throws ReflectiveOperationException {
        for (FlinkSlot slot : job.listFreeSlots()) {
            if (slot.isReserve) {
                Exception cause = new Exception("statestore: the job no longer needs this reserve slot");
                callMethod(job.slotPool, "releaseSlot", callMethod(slot.info, "getAllocationId"), cause);
            }
        }
    }

    /** One check, which reads every slot, serves all the events that precede it in the main thread's queue. */
    private void scheduleSlotCheck() {
        if (!isCheckScheduled) {
            isCheckScheduled = true;
            job.scheduleAction(0, this::checkSlots);
        }
    }

    private void checkSlots() throws ReflectiveOperationException {
        isCheckScheduled = false;
        hasPendingRequests = false;
        try {
            if (isSuspended()) {
                releaseFreeReserveSlots();
            }
            hasPendingRequests = requestMissingSlots();
        } finally {
            // After an exception, the restart continues at once.
            if (!hasPendingRequests) {
                slotsReady.complete(null);
            }
        }
    }

    /** Returns whether a partition waits for a slot that has been requested. */
    private boolean requestMissingSlots() throws ReflectiveOperationException {
        List<FlinkPartition> partitions = getPartitions();
        List<FlinkSlot> slots = job.listSlots();
        Map<String, Integer> slotCounts = new HashMap<>();
        slots.forEach(slot -> slotCounts.merge(slot.worker, 1, Integer::sum));
        slotCounts.forEach((worker, count) -> expectedSlotCounts.merge(worker, count, Math::max));
        // A request to a lost worker would get no response.
        partitions.stream().filter(partition -> !slotCounts.containsKey(partition.worker)).forEach(partition -> {
            fullWorkers.add(partition.worker);
            expectedSlotCounts.remove(partition.worker);
        });

        Map<String, Integer> requiredCounts = new HashMap<>(slotCounts);
        boolean canRequest = !isSuspended() && !job.hasSlotProfiles();
        Map<FlinkPartition, FlinkSlot> matches = job.matchSlots(partitions, slots, worker -> {
            int requiredCount = requiredCounts.getOrDefault(worker, 0) + 1;
            boolean isAvailable = canRequest
                    && (requiredCount <= expectedSlotCounts.getOrDefault(worker, 0) || !fullWorkers.contains(worker));
            if (isAvailable) {
                requiredCounts.put(worker, requiredCount);
            }
            return isAvailable;
        });
        for (Map.Entry<String, Integer> required : requiredCounts.entrySet()) {
            while (expectedSlotCounts.getOrDefault(required.getKey(), 0) < required.getValue()) {
                requestSlot(required.getKey());
            }
        }
        boolean isWaiting = !requiredCounts.equals(slotCounts);
        if (!isWaiting && matches.size() < partitions.size()) {
            FlinkWorkerRequestHook.endDelay();
        }
        return isWaiting;
    }

    private void requestSlot(String worker) throws ReflectiveOperationException {
        expectedSlotCounts.merge(worker, 1, Integer::sum);
        FlinkSlotRequest.send(job.slotPoolService, worker).thenAccept(isAccepted -> {
            if (!isAccepted) {
                job.scheduleAction(0, () -> onRequestRejected(worker));
            }
        });
    }

    private void onRequestRejected(String worker) {
        // A rejection can arrive after the restart has ended.
        if (expectedSlotCounts.computeIfPresent(worker, (key, count) -> count - 1) != null) {
            fullWorkers.add(worker);
            scheduleSlotCheck();
        }
    }

    /**
     * Suspends the use of reserve slots if a partition keeps failing in one, although the job has lost no worker. It
     * compares attempt numbers, so regions that fail together, or one after another, do not add up.
     */
    private void countFailures() throws ReflectiveOperationException {
        Map<String, FlinkSlot> slots = new HashMap<>();
        job.listSlots().forEach(slot -> slots.put(slot.allocation, slot));
        Object checkpoint = job.findLatestCheckpoint();
        if (checkpoint != lastRestoredCheckpoint
                || !getPartitions().stream().allMatch(partition -> slots.containsKey(partition.allocation))) {
            firstFailedAttempts.clear();
        }
        lastRestoredCheckpoint = checkpoint;
        for (FlinkPartition partition : getPartitions()) {
            if (partition.failedAttempt < 0) {
                continue;
            }
            Integer firstAttempt = firstFailedAttempts.putIfAbsent(partition.subtasks.get(0), partition.failedAttempt);
            if (firstAttempt != null && partition.failedAttempt - firstAttempt >= MAX_FAILURES_WITHOUT_CHECKPOINT
                    && slots.get(partition.allocation).isReserve) {
                suspendedUntilNs = System.nanoTime() + SUSPENSION_NS;
            }
        }
    }
}
