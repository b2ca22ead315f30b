package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callForCollection;
import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.loadFlinkClass;
import static dev.statestore.hook.Reflection.setField;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.Proxy;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.WeakHashMap;
import java.util.concurrent.CompletableFuture;

/**
 * Callbacks for Flink's default and adaptive schedulers. They delay a restart until the lost partitions have slots,
 * and assign the slots as the routes say. After any failure, Flink schedules as it would without the hook.
 */
public final class FlinkSchedulerHook {
    /** The adaptive scheduler's {@code Restarting} states that have already waited for their slots. */
    private static final Set<Object> DELAYED_STATES =
            Collections.synchronizedSet(Collections.newSetFromMap(new WeakHashMap<>()));

    private FlinkSchedulerHook() {}

    /** Returns the future after which the default scheduler restarts the tasks that {@code cancellation} cancels. */
    public static Object delayRestart(Object cancellation, Object scheduler) {
        try {
            FlinkJob job = FlinkJob.findJob(scheduler);
            if (job == null) {
                return cancellation;
            }
            job.takeover.beginRestart(callMethod(scheduler, "getExecutionGraph"));
            return ((CompletableFuture<?>) cancellation).thenComposeAsync(ignored -> awaitSlots(job), job.mainThread);
        } catch (Throwable failure) {
            FlinkJob.recordFailure(scheduler, "could not begin a takeover", failure);
            return cancellation;
        }
    }

    /** Returns a {@code SharedSlotProfileRetriever} whose profiles prefer the slots that the routes select. */
    public static Object wrapProfileRetriever(Object retriever, Object slotAllocator) {
        try {
            FlinkJob job = FlinkJob.findJob(slotAllocator);
            if (job == null || !job.needsSlotMatching()) {
                return retriever;
            }
            FlinkSlotAssignment assignment = job.getSlotAssignment();
            honorPreferredAllocations(getField(slotAllocator, "slotProvider"));
            InvocationHandler handler = (proxy, method, arguments) -> {
                Object profile = callMethod(retriever, method.getName(), arguments);
                setPreferredAllocation(job, profile, arguments[0], assignment);
                return profile;
            };
            return Proxy.newProxyInstance(retriever.getClass().getClassLoader(),
                    new Class<?>[] {loadFlinkClass(retriever, "scheduler.SharedSlotProfileRetriever")}, handler);
        } catch (Throwable failure) {
            FlinkJob.recordFailure(slotAllocator, "could not apply the routes", failure);
            return retriever;
        }
    }

    public static void onAdaptiveRestart(Object state) {
        Object scheduler = null;
        try {
            scheduler = getField(state, "context");
            FlinkJob job = FlinkJob.findJob(scheduler);
            if (job != null) {
                job.takeover.beginRestart(callMethod(state, "getExecutionGraph"));
            }
        } catch (Throwable failure) {
            FlinkJob.recordFailure(scheduler, "could not begin a takeover", failure);
        }
    }

    /** Returns true if slots are missing. {@code state} then gets {@code jobStatus} again once they have arrived. */
    public static boolean delayAdaptiveRestart(Object state, Object jobStatus) {
        Object scheduler = null;
        try {
            scheduler = getField(state, "context");
            FlinkJob job = FlinkJob.findJob(scheduler);
            CompletableFuture<Void> slotsReady = job == null || !DELAYED_STATES.add(state) ? null : awaitSlots(job);
            if (slotsReady == null || slotsReady.isDone()) {
                return false;
            }
            slotsReady.thenRun(() -> job.scheduleAction(0, () -> {
                if (getField(job.scheduler, "state") == state) {
                    callMethod(state, "onGloballyTerminalState", jobStatus);
                }
            }));
            return true;
        } catch (Throwable failure) {
            FlinkJob.recordFailure(scheduler, "could not wait for the slots of a takeover", failure);
            return false;
        }
    }

    /** Keeps the adaptive scheduler from scaling up into reserve slots. It uses only the size of the result. */
    public static Object removeSurplusSlots(Object slotInfos, Object slotAllocator) {
        try {
            FlinkJob job = FlinkJob.findJob(slotAllocator);
            if (job == null || !job.takeover.hasUsedReserveSlots) {
                return slotInfos;
            }
            List<Object> infos = new ArrayList<>((Collection<?>) slotInfos);
            for (Iterator<Object> remaining = infos.iterator(); remaining.hasNext();) {
                if (FlinkSlot.isReserve(remaining.next()) && infos.size() > job.takeover.getPartitions().size()) {
                    remaining.remove();
                }
            }
            return infos;
        } catch (Throwable failure) {
            FlinkJob.recordFailure(slotAllocator, "could not count the slots for the parallelism", failure);
            return slotInfos;
        }
    }

    /** Returns the adaptive scheduler's optional {@code plan}, with the slots that the routes select. */
    public static Object applyRoutes(Object plan, Object slotAllocator, Object slotInfos) {
        try {
            FlinkJob job = FlinkJob.findJob(slotAllocator);
            if (job != null && job.needsSlotMatching() && ((Optional<?>) plan).isPresent()) {
                Collection<?> assignments = callForCollection(((Optional<?>) plan).get(), "getSlotAssignments");
                reassignSlots(job, new ArrayList<>(assignments), FlinkSlot.fromSlotInfos((Collection<?>) slotInfos));
            }
        } catch (Throwable failure) {
            FlinkJob.recordFailure(slotAllocator, "could not apply the routes", failure);
        }
        return plan;
    }

    private static void reassignSlots(FlinkJob job, List<Object> assignments, List<FlinkSlot> slots)
            throws ReflectiveOperationException {
        // In a rescale, the partitions change, and Flink assigns them by their key groups.
        int previousCount = job.takeover.getPartitions().size();
        if (previousCount != 0 && previousCount != assignments.size()) {
            return;
        }
        Map<Object, FlinkPartition> previousPartitions = new HashMap<>();
        job.takeover.getPartitions().forEach(
                partition -> partition.subtasks.forEach(subtask -> previousPartitions.put(subtask, partition)));
        List<FlinkPartition> partitions = new ArrayList<>();
        for (Object assignment : assignments) {
            Collection<?> subtasks =
                    callForCollection(callMethod(assignment, "getTarget"), "getContainedExecutionVertices");
            FlinkPartition previous = subtasks.stream().map(previousPartitions::get)
                    .filter(partition -> partition != null).findFirst().orElse(new FlinkPartition(null, null));
            FlinkPartition partition = new FlinkPartition(previous.allocation, previous.worker);
            partition.subtasks.addAll(subtasks);
            partitions.add(partition);
        }
        Map<FlinkPartition, FlinkSlot> matches = job.matchSlots(partitions, slots, worker -> false);
        if (matches.isEmpty()) {
            return;
        }
        Set<FlinkSlot> matchedSlots = new HashSet<>(matches.values());
        Iterator<FlinkSlot> otherSlots = slots.stream().filter(slot -> !matchedSlots.contains(slot))
                .sorted((first, second) -> Boolean.compare(first.isReserve, second.isReserve)).iterator();
        for (int index = 0; index < assignments.size(); index++) {
            FlinkSlot slot = matches.get(partitions.get(index));
            setField(assignments.get(index), "slotInfo", (slot == null ? otherSlots.next() : slot).info);
        }
    }

    private static CompletableFuture<Void> awaitSlots(FlinkJob job) {
        try {
            return job.takeover.awaitSlots();
        } catch (Throwable failure) {
            job.recordFailure("could not request the slots of a takeover", failure);
            return CompletableFuture.completedFuture(null);
        }
    }

    /** Flink ignores a profile's preferred allocations if the job has disabled local recovery. */
    private static void honorPreferredAllocations(Object slotProvider) throws ReflectiveOperationException {
        Object strategy = getField(slotProvider, "slotSelectionStrategy");
        Class<?> type = loadFlinkClass(strategy, "jobmaster.slotpool.PreviousAllocationSlotSelectionStrategy");
        if (!type.isInstance(strategy)) {
            setField(slotProvider, "slotSelectionStrategy", callMethod(type, "create", strategy));
        }
    }

    private static void setPreferredAllocation(
            FlinkJob job, Object profile, Object group, FlinkSlotAssignment assignment) {
        try {
            FlinkPartition partition = new FlinkPartition(null, null);
            partition.subtasks.addAll(callForCollection(group, "getExecutionVertexIds"));
            Object allocationId = partition.subtasks.stream().map(assignment.allocationIdsBySubtask::get)
                    .filter(id -> id != null).findFirst().orElse(null);
            List<String> route = job.findRoute(partition);
            if (allocationId == null && assignment.isFirstDeployment && !route.isEmpty()) {
                // This JobManager is new, and the workers are about to offer the slots of its predecessor.
                Class<?> idType = loadFlinkClass(group, "clusterframework.types.AllocationID");
                allocationId = callMethod(idType, "fromHexString", route.get(0));
            }
            if (allocationId != null) {
                setField(profile, "preferredAllocations", Collections.singleton(allocationId));
            }
            if (!assignment.allocationIds.isEmpty()) {
                setField(profile, "reservedAllocations", assignment.allocationIds);
            }
        } catch (Throwable failure) {
            job.recordFailure("could not apply a route", failure);
        }
    }
}
