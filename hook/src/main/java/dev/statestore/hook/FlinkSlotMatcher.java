package dev.statestore.hook;

import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import java.util.function.Predicate;

/** Gives each partition of a Flink job a slot on the first worker of its route that has one. */
final class FlinkSlotMatcher {
    private final Map<String, FlinkSlot> freeSlots = new LinkedHashMap<>();
    private final Map<String, List<FlinkSlot>> slotsByWorker = new HashMap<>();
    private final Map<FlinkPartition, FlinkSlot> matches = new HashMap<>();

    private FlinkSlotMatcher() {}

    /**
     * Returns the slot of each partition that has one. {@code findRoute} returns a partition's route, which is the
     * allocation that the operator observed and then the workers to try, or an empty list. {@code awaitSlot} is called
     * for a worker that has no slot for a lost partition, and returns whether the partition waits for a new one there.
     */
    static Map<FlinkPartition, FlinkSlot> matchSlots(List<FlinkPartition> partitions, List<FlinkSlot> slots,
            Function<FlinkPartition, List<String>> findRoute, Predicate<String> awaitSlot) {
        FlinkSlotMatcher matcher = new FlinkSlotMatcher();
        for (boolean isReserve : new boolean[] {false, true}) {
            slots.stream().filter(slot -> slot.isReserve == isReserve)
                    .forEach(slot -> matcher.freeSlots.put(slot.allocation, slot));
        }
        matcher.freeSlots.values().forEach(slot -> matcher.getSlots(slot.worker).add(slot));
        List<FlinkPartition> lostPartitions = new ArrayList<>();
        List<FlinkPartition> survivingPartitions = new ArrayList<>();
        for (FlinkPartition partition : partitions) {
            // After the loss of a JobManager, only the route knows the slot that has the partition's local state.
            String allocation = partition.allocation != null
                    ? partition.allocation
                    : findRoute.apply(partition).stream().findFirst().orElse(null);
            boolean hasSlot = matcher.takeSlot(partition, matcher.freeSlots.remove(allocation));
            (hasSlot ? survivingPartitions : lostPartitions).add(partition);
        }
        for (FlinkPartition partition : lostPartitions) {
            for (String worker : listWorkers(findRoute.apply(partition))) {
                if (matcher.takeFreeSlot(partition, matcher.getSlots(worker), true) || awaitSlot.test(worker)) {
                    break;
                }
            }
        }
        for (FlinkPartition partition : survivingPartitions) {
            if (!partition.isPinned) {
                matcher.movePartition(partition, findRoute.apply(partition));
            }
        }
        return matcher.matches;
    }

    /** Moves {@code partition} to a free regular slot, if its route prefers that to the slot that it has. */
    private void movePartition(FlinkPartition partition, List<String> route) {
        FlinkSlot current = matches.get(partition);
        if (route.isEmpty() && current.isReserve) {
            // Without the operator, nothing else would end the takeover.
            takeFreeSlot(partition, freeSlots.values(), false);
        } else if (route.isEmpty() || !route.get(0).equals(current.allocation)) {
            return;
        }
        for (String worker : listWorkers(route)) {
            boolean isOwner = worker.equals(current.worker);
            if (isOwner && !current.isReserve || takeFreeSlot(partition, getSlots(worker), false) || isOwner) {
                return;
            }
        }
    }

    /** Takes the first free slot of {@code candidates}, in which the regular slots precede the reserve slots. */
    private boolean takeFreeSlot(FlinkPartition partition, Collection<FlinkSlot> candidates, boolean acceptsReserve) {
        for (FlinkSlot slot : candidates) {
            if (slot.isReserve && !acceptsReserve) {
                break;
            } else if (takeSlot(partition, freeSlots.remove(slot.allocation))) {
                return true;
            }
        }
        return false;
    }

    private List<FlinkSlot> getSlots(String worker) {
        return slotsByWorker.computeIfAbsent(worker, key -> new ArrayList<>());
    }

    private boolean takeSlot(FlinkPartition partition, FlinkSlot slot) {
        if (slot != null) {
            matches.put(partition, slot);
        }
        return slot != null;
    }

    private static List<String> listWorkers(List<String> route) {
        return route.isEmpty() ? Collections.emptyList() : route.subList(1, route.size());
    }
}
