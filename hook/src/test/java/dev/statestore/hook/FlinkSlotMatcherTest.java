package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.function.Predicate;
import org.junit.jupiter.api.Test;

/** An allocation's first letter is its worker. The allocation of a reserve slot ends with "r". */
final class FlinkSlotMatcherTest {
    private final List<FlinkPartition> partitions = new ArrayList<>();
    private final Map<FlinkPartition, List<String>> routes = new HashMap<>();
    private Predicate<String> awaitSlot = worker -> false;

    private void addPartition(String allocation, String... route) {
        FlinkPartition partition = new FlinkPartition(allocation, null);
        partitions.add(partition);
        routes.put(partition, List.of(route));
    }

    /** Returns each partition's new allocation, or "none". */
    private List<String> matchSlots(String... allocations) {
        List<FlinkSlot> slots = new ArrayList<>();
        for (String allocation : allocations) {
            slots.add(new FlinkSlot(allocation, allocation.substring(0, 1), allocation.endsWith("r"), null));
        }
        Map<FlinkPartition, FlinkSlot> matches = FlinkSlotMatcher.matchSlots(partitions, slots, routes::get, awaitSlot);
        return partitions.stream().map(matches::get).map(slot -> slot == null ? "none" : slot.allocation).toList();
    }

    @Test
    void lostPartitionTakesRegularSlotOnFirstWorkerThatHasSlots() {
        addPartition("a1", "a1", "a", "c", "b");
        assertEquals(List.of("c1"), matchSlots("b1", "cr", "c1"));
    }

    @Test
    void lostPartitionWaitsForPreferredWorker() {
        addPartition("a1", "a1", "a", "b", "c");
        awaitSlot = "b"::equals;
        assertEquals(List.of("none"), matchSlots("c1"));
    }

    @Test
    void survivingPartitionKeepsItsSlot() {
        addPartition("a1", "a1", "a", "b");
        addPartition("b1", "b1", "b", "c");
        assertEquals(List.of("none", "b1"), matchSlots("b1", "c1"));
    }

    @Test
    void staleRouteDoesNotMovePartition() {
        addPartition("br", "a1", "c", "b");
        assertEquals(List.of("br"), matchSlots("br", "c1"));
    }

    @Test
    void withoutRouteOnlyPartitionInReserveSlotMoves() {
        addPartition("a1");
        addPartition("b1");
        addPartition("br");
        assertEquals(List.of("none", "b1", "c1"), matchSlots("b1", "br", "c1"));
    }

    @Test
    void routeMovesPartitionToRegularSlotOnly() {
        addPartition("a1", "a1", "b", "c", "a");
        assertEquals(List.of("c1"), matchSlots("a1", "br", "c1"));
    }

    @Test
    void partitionLeavesReserveSlotForRegularSlotOfSameWorker() {
        addPartition("ar", "ar", "a", "b");
        assertEquals(List.of("a1"), matchSlots("ar", "b1", "a1"));
        assertEquals(List.of("ar"), matchSlots("ar", "b1"));
    }

    @Test
    void newJobManagerUsesAllocationsOfRoutes() {
        addPartition(null, "a2", "a");
        addPartition(null, "a1", "a");
        assertEquals(List.of("a2", "a1"), matchSlots("a1", "a2"));
    }

    @Test
    void noSlotIsMatchedTwice() {
        List<String> allocations = List.of("a1", "a2", "ar", "b1", "b2", "br", "c1", "c2", "cr");
        for (int seed = 0; seed < 2_000; seed++) {
            Random random = new Random(seed);
            partitions.clear();
            for (int index = random.nextInt(8); index >= 0; index--) {
                String allocation = allocations.get(random.nextInt(allocations.size()));
                String owner = random.nextBoolean() ? allocation : allocations.get(random.nextInt(allocations.size()));
                String[] route = {owner, Character.toString('a' + random.nextInt(3)), "b"};
                addPartition(random.nextInt(4) == 0 ? null : allocation, random.nextInt(4) > 0 ? route : new String[0]);
            }
            List<String> available = allocations.stream().filter(allocation -> random.nextInt(4) > 0).toList();
            List<String> matched = new ArrayList<>(matchSlots(available.toArray(String[]::new)));
            matched.removeIf("none"::equals);
            assertEquals(new HashSet<>(matched).size(), matched.size(), "seed " + seed);
            assertTrue(available.containsAll(matched), "seed " + seed);
        }
    }
}
