package dev.statestore.hook;

import static dev.statestore.hook.Rewriter.OBJECT;
import static dev.statestore.hook.Rewriter.instrumentEntries;
import static dev.statestore.hook.Rewriter.instrumentReturns;

/** Selects the methods of Flink that allocate and assign slots, and their callbacks. */
final class FlinkSlotRewriter {
    private static final String RUNTIME = "org/apache/flink/runtime/";
    private static final String RESERVE_HOOK = "dev/statestore/hook/FlinkReserveHook";
    private static final String JOB_HOOK = "dev/statestore/hook/FlinkJobHook";
    private static final String SCHEDULER_HOOK = "dev/statestore/hook/FlinkSchedulerHook";
    private static final String WORKER_REQUEST_HOOK = "dev/statestore/hook/FlinkWorkerRequestHook";
    private static final String ONE_ARGUMENT = "(" + OBJECT + ")";
    private static final String TWO_ARGUMENTS = "(" + OBJECT + OBJECT + ")";
    private static final String THREE_ARGUMENTS = "(" + OBJECT + OBJECT + OBJECT + ")";

    private FlinkSlotRewriter() {}

    /** Returns null for a class that needs no change. A TaskManager without reserve slots needs none. */
    static byte[] instrumentWorkerClass(String className, byte[] bytecode) {
        if (!className.startsWith(RUNTIME) || System.getenv(FlinkReserveHook.RESERVE_VARIABLE) == null) {
            return null;
        }
        switch (className) {
            case RUNTIME + "taskexecutor/TaskExecutor":
                bytecode = instrumentEntries("allocateSlot(", bytecode,
                        RESERVE_HOOK, "resolveSlotProfile", TWO_ARGUMENTS + OBJECT, 4, 0);
                bytecode = instrumentReturns("allocateSlot(", bytecode,
                        RESERVE_HOOK, "onSlotAllocated", TWO_ARGUMENTS + "V", 0, 3);
                return instrumentReturns("canBeReleased()", bytecode,
                        RESERVE_HOOK, "canBeReleased", TWO_ARGUMENTS + OBJECT, 0);
            case RUNTIME + "taskexecutor/slot/TaskSlotTableImpl":
                bytecode = instrumentReturns("createSlotReport(", bytecode,
                        RESERVE_HOOK, "removeReserveSlots", ONE_ARGUMENT + OBJECT);
                return instrumentEntries("markSlotInactive(", bytecode,
                        RESERVE_HOOK, "onSlotInactive", TWO_ARGUMENTS + "V", 0, 1);
            case RUNTIME + "memory/MemoryManager":
                bytecode = instrumentEntries("getSharedMemoryResourceForManagedMemory(", bytecode,
                        RESERVE_HOOK, "selectMemoryManager", TWO_ARGUMENTS + OBJECT, 0, 1);
                return instrumentEntries("getExternalSharedMemoryResource(", bytecode,
                        RESERVE_HOOK, "selectMemoryManager", TWO_ARGUMENTS + OBJECT, 0, 1);
            default:
                return null;
        }
    }

    /** Returns null for a class that needs no change. */
    static byte[] instrumentCoordinatorClass(String className, byte[] bytecode) {
        switch (className) {
            case RUNTIME + "jobmaster/JobMaster":
                bytecode = instrumentEntries("onStart()", bytecode, JOB_HOOK, "onJobStarted", ONE_ARGUMENT + "V", 0);
                return instrumentEntries("onStop()", bytecode, JOB_HOOK, "onJobStopped", ONE_ARGUMENT + "V", 0);
            case RUNTIME + "jobmaster/slotpool/DefaultDeclarativeSlotPool":
                bytecode = instrumentEntries("matchOfferWithOutstandingRequirements(", bytecode,
                        JOB_HOOK, "selectOfferMatcher", THREE_ARGUMENTS + OBJECT, 4, 0, 1);
                bytecode = instrumentEntries("releaseSlots(L" + RUNTIME + "clusterframework/types/ResourceID;",
                        bytecode, JOB_HOOK, "onWorkerLost", ONE_ARGUMENT + "V", 0);
                return instrumentEntries("releaseIdleSlots(", bytecode,
                        JOB_HOOK, "onIdleSlotCheck", ONE_ARGUMENT + "V", 0);
            case RUNTIME + "resourcemanager/active/ActiveResourceManager":
                return instrumentEntries("checkResourceDeclarations()", bytecode,
                        WORKER_REQUEST_HOOK, "delayWorkerRequests", ONE_ARGUMENT + "Z", 0);
            case RUNTIME + "scheduler/DefaultScheduler":
                return instrumentReturns("cancelTasksAsync(", bytecode,
                        SCHEDULER_HOOK, "delayRestart", TWO_ARGUMENTS + OBJECT, 0);
            case RUNTIME + "scheduler/SlotSharingExecutionSlotAllocator":
                return instrumentEntries("allocateSharedSlots(", bytecode,
                        SCHEDULER_HOOK, "wrapProfileRetriever", TWO_ARGUMENTS + OBJECT, 2, 0);
            case RUNTIME + "scheduler/adaptive/Restarting":
                bytecode = instrumentReturns("<init>", bytecode,
                        SCHEDULER_HOOK, "onAdaptiveRestart", ONE_ARGUMENT + "V", 0);
                return instrumentEntries("onGloballyTerminalState(", bytecode,
                        SCHEDULER_HOOK, "delayAdaptiveRestart", TWO_ARGUMENTS + "Z", 0, 1);
            case RUNTIME + "scheduler/adaptive/allocator/SlotSharingSlotAllocator":
                bytecode = instrumentEntries("determineParallelism(", bytecode,
                        SCHEDULER_HOOK, "removeSurplusSlots", TWO_ARGUMENTS + OBJECT, 2, 0);
                return instrumentReturns("determineParallelismAndCalculateAssignment(", bytecode,
                        SCHEDULER_HOOK, "applyRoutes", THREE_ARGUMENTS + OBJECT, 0, 2);
            default:
                return null;
        }
    }
}
