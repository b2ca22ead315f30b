package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callChain;
import static dev.statestore.hook.Reflection.callMethod;

import java.util.ArrayList;
import java.util.Collection;
import java.util.List;

/** A slot in a Flink job's slot pool. */
final class FlinkSlot {
    /** The extended resource with which a JobManager requests a reserve slot. */
    static final String RESERVE_RESOURCE = "statestore-reserve-slot";

    final String allocation;
    /** The TaskManager's resource id. */
    final String worker;
    final boolean isReserve;
    /** Flink's {@code SlotInfo}. */
    final Object info;

    FlinkSlot(String allocation, String worker, boolean isReserve, Object info) {
        this.allocation = allocation;
        this.worker = worker;
        this.isReserve = isReserve;
        this.info = info;
    }

    static List<FlinkSlot> fromSlotInfos(Collection<?> infos) throws ReflectiveOperationException {
        List<FlinkSlot> slots = new ArrayList<>();
        for (Object info : infos) {
            String worker = callChain(info, "getTaskManagerLocation", "getResourceID").toString();
            slots.add(new FlinkSlot(callMethod(info, "getAllocationId").toString(), worker, isReserve(info), info));
        }
        return slots;
    }

    /** {@code slot} is any of Flink's objects that describe a slot. A reserve slot has an empty resource profile. */
    static boolean isReserve(Object slot) throws ReflectiveOperationException {
        Object profile = callMethod(slot, "getResourceProfile");
        return profile.equals(getEmptyProfile(profile));
    }

    static Object getEmptyProfile(Object anyProfile) throws ReflectiveOperationException {
        return anyProfile.getClass().getField("ZERO").get(null);
    }
}
