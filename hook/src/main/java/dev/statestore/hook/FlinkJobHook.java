package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.setField;

import java.util.Map;
import java.util.Optional;
import java.util.function.Function;

/** Callbacks for the instrumented JobMaster and its slot pool. */
public final class FlinkJobHook {
    private FlinkJobHook() {}

    public static void onJobStarted(Object jobMaster) {
        try {
            if (isStreamingScheduler(getField(jobMaster, "schedulerNG"))) {
                FlinkJob job = new FlinkJob(jobMaster);
                FlinkJob.JOBS.add(job);
                job.scheduleAction(0, job.rebalance::pollJob);
            }
        } catch (Throwable failure) {
            Agent.status.recordError("could not observe a job: " + failure);
        }
    }

    public static void onJobStopped(Object jobMaster) {
        FlinkJob.JOBS.remove(FlinkJob.findJob(jobMaster));
    }

    /** Returns the function that finds the requirement that {@code offer} fulfills. A reserve slot needs none. */
    public static Object selectOfferMatcher(Object matcher, Object slotPool, Object offer) {
        try {
            FlinkJob job = FlinkJob.findJob(slotPool);
            if (job == null) {
                return matcher;
            }
            job.takeover.onSlotOffered();
            if (FlinkSlot.isReserve(offer)) {
                job.takeover.hasUsedReserveSlots = true;
                Object anyProfile = callMethod(offer, "getResourceProfile").getClass().getField("UNKNOWN").get(null);
                return (Function<Object, Object>) profile -> Optional.of(anyProfile);
            }
            countRegularSlots(job);
        } catch (Throwable failure) {
            FlinkJob.recordFailure(slotPool, "could not match a slot offer", failure);
        }
        return matcher;
    }

    public static void onWorkerLost(Object slotPool) {
        try {
            FlinkJob job = FlinkJob.findJob(slotPool);
            if (job != null) {
                job.takeover.onWorkerLost();
            }
        } catch (Throwable failure) {
            FlinkJob.recordFailure(slotPool, "could not handle the loss of a worker", failure);
        }
    }

    public static void onIdleSlotCheck(Object slotPool) {
        try {
            FlinkJob job = FlinkJob.findJob(slotPool);
            if (job != null) {
                countRegularSlots(job);
            }
        } catch (Throwable failure) {
            FlinkJob.recordFailure(slotPool, "could not count the regular slots", failure);
        }
    }

    /** The tasks of a batch job use a slot one after another, so keeping it for a partition would starve them. */
    private static boolean isStreamingScheduler(Object scheduler) throws ReflectiveOperationException {
        String name = scheduler.getClass().getSimpleName();
        return name.equals("AdaptiveScheduler") || name.equals("DefaultScheduler")
                && (Boolean) getField(getField(scheduler, "executionSlotAllocator"), "slotWillBeOccupiedIndefinitely");
    }

    /**
     * Excludes the reserve slots from the requirements that the pool considers fulfilled. The pool then accepts the
     * slots of a replacement worker, and keeps them until the rebalance.
     */
    private static void countRegularSlots(FlinkJob job) throws ReflectiveOperationException {
        if (!job.takeover.hasUsedReserveSlots) {
            return;
        }
        Map<?, ?> requirements = (Map<?, ?>) getField(job.slotPool, "slotToRequirementProfileMappings");
        Object counter = callMethod(getField(job.slotPool, "fulfilledResourceRequirements").getClass(), "empty");
        for (FlinkSlot slot : job.listSlots()) {
            if (!slot.isReserve) {
                counter = callMethod(counter, "add", requirements.get(callMethod(slot.info, "getAllocationId")), 1);
            }
        }
        setField(job.slotPool, "fulfilledResourceRequirements", counter);
    }
}
