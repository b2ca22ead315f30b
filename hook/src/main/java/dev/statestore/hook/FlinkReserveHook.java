package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.loadEngineClass;
import static dev.statestore.hook.Reflection.setField;

import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.WeakHashMap;
import java.util.concurrent.CompletableFuture;

/**
 * Callbacks for the instrumented classes of a TaskManager, which provide its reserve slots.
 *
 * <p>A JobManager's hook requests a reserve slot with a resource that no TaskManager has, so one without this hook
 * rejects the request. The slot is allocated with an empty resource profile, and is never reported to the
 * ResourceManager. Flink therefore neither uses it for anything else, nor stops replacing the lost TaskManager.
 */
public final class FlinkReserveHook {
    /** The slot count, the managed bytes of each slot, and the network bytes of all slots. */
    static final String RESERVE_VARIABLE = "STATESTORE_RESERVE_SLOTS";

    /** Maps the memory manager of a reserve slot to that of a regular slot of the same job. */
    private static final Map<Object, Object> ROCKSDB_MEMORY_MANAGERS = Collections.synchronizedMap(new WeakHashMap<>());
    static boolean hasAddedNetworkMemory;

    private FlinkReserveHook() {}

    /** Returns the empty profile if {@code profile} requests a reserve slot and one is available. */
    public static Object resolveSlotProfile(Object profile, Object taskExecutor) {
        try {
            if (profile.toString().contains(FlinkSlot.RESERVE_RESOURCE)
                    && !Agent.status.hasFatalError()
                    && listSlots(taskExecutor, true).size() < readSetting(0)) {
                addNetworkMemory(taskExecutor);
                return FlinkSlot.getEmptyProfile(profile);
            }
        } catch (Throwable failure) {
            Agent.status.recordFatalError("could not allocate a reserve slot: " + failure);
        }
        return profile;
    }

    /** Gives a new reserve slot its managed memory. */
    public static void onSlotAllocated(Object taskExecutor, Object allocationId) {
        try {
            Object slot = getSlotsByAllocation(getField(taskExecutor, "taskSlotTable")).get(allocationId);
            if (slot == null || !FlinkSlot.isReserve(slot)) {
                return;
            }
            Object emptyManager = callMethod(slot, "getMemoryManager");
            Object pageSize = callMethod(emptyManager, "getPageSize");
            Object manager = callMethod(emptyManager.getClass(), "create", readSetting(1), pageSize);
            setField(slot, "memoryManager", manager);
            for (Object regularSlot : listSlots(taskExecutor, false)) {
                if (callMethod(regularSlot, "getJobId").equals(callMethod(slot, "getJobId"))) {
                    ROCKSDB_MEMORY_MANAGERS.put(manager, callMethod(regularSlot, "getMemoryManager"));
                }
            }
        } catch (Throwable failure) {
            Agent.status.recordFatalError("could not give a reserve slot its managed memory: " + failure);
        }
    }

    /** Makes RocksDB in a reserve slot share the block cache and the write buffers of a regular slot. */
    public static Object selectMemoryManager(Object manager, Object resourceType) {
        try {
            Object regularManager = ROCKSDB_MEMORY_MANAGERS.get(manager);
            if (regularManager != null && resourceType.toString().startsWith("state-rocks")
                    && !(Boolean) callMethod(regularManager, "isShutdown")) {
                return regularManager;
            }
        } catch (Throwable failure) {
            Agent.status.recordFatalError("could not share RocksDB's memory with a reserve slot: " + failure);
        }
        return manager;
    }

    /** The ResourceManager considers a TaskManager idle if it uses only reserve slots. */
    public static Object canBeReleased(Object result, Object taskExecutor) {
        try {
            return listSlots(taskExecutor, true).isEmpty() ? result : CompletableFuture.completedFuture(false);
        } catch (Throwable failure) {
            Agent.status.recordFatalError("could not list the reserve slots: " + failure);
            return result;
        }
    }

    public static Object removeReserveSlots(Object slotReport) {
        try {
            Iterator<?> slots = ((Collection<?>) getField(slotReport, "slotsStatus")).iterator();
            while (slots.hasNext()) {
                if (FlinkSlot.isReserve(slots.next())) {
                    slots.remove();
                }
            }
        } catch (Throwable failure) {
            Agent.status.recordFatalError("could not remove the reserve slots from a slot report: " + failure);
        }
        return slotReport;
    }

    /** Frees a reserve slot when its JobManager is lost, because the next JobManager may have no hook. */
    public static void onSlotInactive(Object slotTable, Object allocationId) {
        try {
            Object slot = getSlotsByAllocation(slotTable).get(allocationId);
            if (slot != null && FlinkSlot.isReserve(slot)) {
                callMethod(getField(slotTable, "slotActions"), "freeSlot", allocationId);
            }
        } catch (Throwable failure) {
            Agent.status.recordFatalError("could not free a reserve slot: " + failure);
        }
    }

    /** The buffers are native memory, which does not count against the JVM's limit for direct memory. */
    private static void addNetworkMemory(Object taskExecutor) throws ReflectiveOperationException {
        if (hasAddedNetworkMemory) {
            return;
        }
        Object pool = callMethod(getField(taskExecutor, "shuffleEnvironment"), "getNetworkBufferPool");
        Class<?> memoryUtils = loadEngineClass(pool, "org.apache.flink.core.memory.MemoryUtils");
        Class<?> segmentFactory = loadEngineClass(pool, "org.apache.flink.core.memory.MemorySegmentFactory");
        int segmentSize = (Integer) getField(pool, "memorySegmentSize");
        long segmentCount = readSetting(2) / segmentSize;
        long address = (Long) callMethod(memoryUtils, "allocateUnsafe", segmentCount * segmentSize);
        hasAddedNetworkMemory = true;
        List<Object> segments = new ArrayList<>();
        for (long index = 0; index < segmentCount; index++) {
            long segmentAddress = address + index * segmentSize;
            Object buffer = callMethod(memoryUtils, "wrapUnsafeMemoryWithByteBuffer", segmentAddress, segmentSize);
            segments.add(callMethod(segmentFactory, "wrapOffHeapMemory", buffer));
        }
        callMethod(pool, "internalRecycleMemorySegments", segments);
        synchronized (getField(pool, "factoryLock")) {
            int totalCount = (Integer) getField(pool, "totalNumberOfMemorySegments");
            setField(pool, "totalNumberOfMemorySegments", totalCount + segments.size());
        }
    }

    private static List<Object> listSlots(Object taskExecutor, boolean isReserve) throws ReflectiveOperationException {
        List<Object> slots = new ArrayList<>();
        for (Object slot : getSlotsByAllocation(getField(taskExecutor, "taskSlotTable")).values()) {
            if (FlinkSlot.isReserve(slot) == isReserve) {
                slots.add(slot);
            }
        }
        return slots;
    }

    private static Map<?, ?> getSlotsByAllocation(Object slotTable) throws ReflectiveOperationException {
        return (Map<?, ?>) getField(slotTable, "allocatedSlots");
    }

    private static long readSetting(int index) {
        return Long.parseLong(Agent.splitEnvironmentVariable(RESERVE_VARIABLE)[index]);
    }
}
