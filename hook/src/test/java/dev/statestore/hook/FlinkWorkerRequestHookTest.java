package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

final class FlinkWorkerRequestHookTest extends HookTestBase {
    /** Stands for both the ResourceManager and its main thread. */
    private static final class ResourceManager {
        final List<Runnable> scheduled = new ArrayList<>();
        int checkCount;

        Object getMainThreadExecutor() {
            return this;
        }

        void schedule(Runnable task, long delay, TimeUnit unit) {
            scheduled.add(task);
        }

        void checkResourceDeclarations() {
            checkCount += FlinkWorkerRequestHook.delayWorkerRequests(this) ? 0 : 1;
        }
    }

    private final ResourceManager resourceManager = new ResourceManager();

    @AfterEach
    void resetRoutes() {
        RouteServer.routes = Map.of();
        FlinkWorkerRequestHook.endDelay();
    }

    private boolean isDelayedAfterLoss(Map<String, List<String>> routes) {
        RouteServer.routes = routes;
        RouteServer.lastOperatorRequestNs = System.nanoTime();
        FlinkWorkerRequestHook.onWorkerLost("a");
        return FlinkWorkerRequestHook.delayWorkerRequests(resourceManager);
    }

    @Test
    void podIsRequestedAtOnceUnlessEveryLostPartitionHasAnotherWorker() {
        assertFalse(isDelayedAfterLoss(Map.of("0", List.of("slot", "b", "a"))));
        assertFalse(isDelayedAfterLoss(Map.of("0", List.of("slot", "a", "b"), "1", List.of("slot", "a"))));
    }

    @Test
    void delayedRequestIsRepeatedWhenTheDelayEnds() {
        assertTrue(isDelayedAfterLoss(Map.of("0", List.of("slot", "a", "b"))));
        FlinkWorkerRequestHook.endDelay();
        resourceManager.scheduled.get(0).run();
        assertEquals(1, resourceManager.checkCount);
    }
}
