package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callForCollection;
import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.function.Predicate;

/** The hook's view of one job in a JobManager. Its state is confined to the JobMaster's main thread. */
final class FlinkJob {
    static final List<FlinkJob> JOBS = new CopyOnWriteArrayList<>();
    /** Routes outlive a restart of the operator, but not its removal, after which the replicas are deleted. */
    static final long ROUTES_TTL_NS = TimeUnit.MINUTES.toNanos(15);
    private static final long ERROR_TTL_NS = TimeUnit.SECONDS.toNanos(30);

    interface Action {
        void run() throws ReflectiveOperationException;
    }

    final Object jobMaster;
    final Object scheduler;
    final Object slotPoolService;
    final Object slotPool;
    final Object slotAllocator;
    final Executor mainThread;
    final String id;
    final boolean isAdaptive;
    final FlinkTakeover takeover = new FlinkTakeover(this);
    final FlinkRebalance rebalance = new FlinkRebalance(this);
    volatile long errorExpiryNs = System.nanoTime();
    private volatile String error;
    private FlinkSlotAssignment slotAssignment;

    FlinkJob(Object jobMaster) throws ReflectiveOperationException {
        this.jobMaster = jobMaster;
        scheduler = getField(jobMaster, "schedulerNG");
        isAdaptive = scheduler.getClass().getSimpleName().equals("AdaptiveScheduler");
        slotAllocator = getField(scheduler, isAdaptive ? "slotAllocator" : "executionSlotAllocator");
        slotPoolService = getField(jobMaster, "slotPoolService");
        slotPool = getField(slotPoolService, "declarativeSlotPool");
        mainThread = (Executor) callMethod(jobMaster, "getMainThreadExecutor");
        id = getField(slotPoolService, "jobId").toString();
    }

    /** Returns the job that {@code component} belongs to, or null. */
    static FlinkJob findJob(Object component) {
        for (FlinkJob job : JOBS) {
            if (component == job.jobMaster || component == job.scheduler || component == job.slotPool
                    || component == job.slotAllocator) {
                return job;
            }
        }
        return null;
    }

    /** Records {@code failure} for the job that {@code component} belongs to, if there is one. */
    static void recordFailure(Object component, String context, Throwable failure) {
        FlinkJob job = findJob(component);
        if (job == null) {
            Agent.status.recordFailure(context, failure);
        } else {
            job.recordFailure(context, failure);
        }
    }

    /** Disables this job's routes for {@link #ERROR_TTL_NS}, or all routes permanently if Flink is incompatible. */
    void recordFailure(String context, Throwable failure) {
        error = Agent.status.recordFailure("job " + id + ": " + context, failure);
        errorExpiryNs = System.nanoTime() + ERROR_TTL_NS;
    }

    /** Returns null if the job's last error has expired. Any thread may call this. */
    String getError() {
        return System.nanoTime() - errorExpiryNs < 0 ? error : null;
    }

    /** Runs {@code action} in the main thread, unless the job has stopped by then. */
    void scheduleAction(long delayMs, Action action) {
        Runnable task = () -> {
            try {
                if (JOBS.contains(this)) {
                    action.run();
                }
            } catch (Throwable failure) {
                // An exception in the main thread would stop the JobManager.
                recordFailure("could not manage the slots", failure);
            }
        };
        try {
            if (delayMs == 0) {
                mainThread.execute(task);
            } else {
                callMethod(mainThread, "schedule", task, delayMs, TimeUnit.MILLISECONDS);
            }
        } catch (Throwable failure) {
            recordFailure("could not schedule an action", failure);
        }
    }

    /** Returns null unless the job is running. */
    Object findRunningGraph() throws ReflectiveOperationException {
        if (!isAdaptive) {
            boolean isRunning = callMethod(scheduler, "requestJobStatus").toString().equals("RUNNING");
            return isRunning ? callMethod(scheduler, "getExecutionGraph") : null;
        }
        Object state = getField(scheduler, "state");
        return state.getClass().getSimpleName().equals("Executing") ? callMethod(state, "getExecutionGraph") : null;
    }

    List<FlinkSlot> listSlots() throws ReflectiveOperationException {
        return FlinkSlot.fromSlotInfos(callForCollection(slotPool, "getAllSlotsInformation"));
    }

    List<FlinkSlot> listFreeSlots() throws ReflectiveOperationException {
        List<FlinkSlot> freeSlots = new ArrayList<>();
        for (FlinkSlot slot : listSlots()) {
            if ((Boolean) callMethod(slotPool, "containsFreeSlot", callMethod(slot.info, "getAllocationId"))) {
                freeSlots.add(slot);
            }
        }
        return freeSlots;
    }

    /** A partition must be able to leave its reserve slot after the operator has removed the routes. */
    boolean needsSlotMatching() {
        return !RouteServer.routes.isEmpty() || takeover.hasUsedReserveSlots;
    }

    /** The operator names a partition by the job's id and one of its subtasks. */
    List<String> findRoute(FlinkPartition partition) {
        Map<String, List<String>> routes =
                getError() == null ? RouteServer.getRoutes(ROUTES_TTL_NS) : Collections.emptyMap();
        for (Object subtask : partition.subtasks) {
            List<String> route = routes.get(id + "/" + subtask);
            if (route != null) {
                return route;
            }
        }
        return Collections.emptyList();
    }

    Map<FlinkPartition, FlinkSlot> matchSlots(
            List<FlinkPartition> partitions, List<FlinkSlot> slots, Predicate<String> awaitSlot) {
        return FlinkSlotMatcher.matchSlots(partitions, slots, this::findRoute, awaitSlot);
    }

    /**
     * Flink allocates the slots of each region separately. The regions that are already in the main thread's queue
     * share one result. A restart that begins later is queued behind the action that discards it.
     */
    FlinkSlotAssignment getSlotAssignment() throws ReflectiveOperationException {
        if (slotAssignment == null) {
            slotAssignment = new FlinkSlotAssignment(this);
            scheduleAction(0, () -> slotAssignment = null);
        }
        return slotAssignment;
    }

    /** Returns Flink's newest {@code CompletedCheckpoint}, or null. */
    Object findLatestCheckpoint() throws ReflectiveOperationException {
        Object store = getField(scheduler, "completedCheckpointStore");
        boolean isDeactivated = store.getClass().getSimpleName().startsWith("Deactivated");
        return isDeactivated ? null : callMethod(store, "getLatestCheckpoint");
    }

    /** Returns whether the job has fine-grained resource requirements, which no reserve slot matches. */
    boolean hasSlotProfiles() throws ReflectiveOperationException {
        for (Object requirement : callForCollection(slotPool, "getResourceRequirements")) {
            Object profile = callMethod(requirement, "getResourceProfile");
            if (!profile.equals(profile.getClass().getField("UNKNOWN").get(null))) {
                return true;
            }
        }
        return false;
    }
}
