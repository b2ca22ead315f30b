package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.Map;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

final class FlinkReserveHookTest extends HookTestBase {
    public record Profile(String resource) {
        public static final Profile ZERO = new Profile("");
    }

    /** Also its slot table. */
    private static final class TaskExecutor {
        final Object taskSlotTable = this;
        final Map<Object, Object> allocatedSlots = Map.of();
    }

    private static final Profile REQUEST = new Profile(FlinkSlot.RESERVE_RESOURCE);

    @BeforeEach
    void configureReserveSlots() throws Exception {
        setEnvironmentVariable(FlinkReserveHook.RESERVE_VARIABLE, "2 1 1");
        FlinkReserveHook.hasAddedNetworkMemory = true;
    }

    @Test
    void cacheErrorDoesNotDisableReserveSlots() {
        Agent.status.recordError("could not use the cache");
        assertEquals(Profile.ZERO, FlinkReserveHook.resolveSlotProfile(REQUEST, new TaskExecutor()));
    }

    @Test
    void errorInReserveHookDisablesReserveSlots() {
        FlinkReserveHook.removeReserveSlots(new Object());
        assertEquals(REQUEST, FlinkReserveHook.resolveSlotProfile(REQUEST, new TaskExecutor()));
    }
}
