package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

import java.util.List;
import java.util.concurrent.TimeUnit;

/**
 * Delays the pod that replaces a lost TaskManager while the survivors take over. Flink would otherwise create a pod,
 * delete it when the restart withdraws the job's requirements, and create another, all during the pause.
 */
public final class FlinkWorkerRequestHook {
    private static final long DELAY_NS = TimeUnit.SECONDS.toNanos(3);
    private static final long RETRY_INTERVAL_MS = 100;

    private static volatile long delayedUntilNs = System.nanoTime();

    private FlinkWorkerRequestHook() {}

    /** Begins the delay if {@code worker} runs partitions, and the route of each names another worker. */
    static void onWorkerLost(String worker) {
        boolean hasPartition = false;
        for (List<String> route : RouteServer.getRoutes(FlinkJob.ROUTES_TTL_NS).values()) {
            if (route.indexOf(worker) == 1) {
                if (route.size() == 2) {
                    return;
                }
                hasPartition = true;
            }
        }
        if (hasPartition) {
            delayedUntilNs = System.nanoTime() + DELAY_NS;
        }
    }

    /** Called when a lost partition gets no slot, and so needs the new pod. */
    static void endDelay() {
        delayedUntilNs = System.nanoTime();
    }

    /** Returns true if {@code resourceManager} must not create or delete pods now. It then tries again later. */
    public static boolean delayWorkerRequests(Object resourceManager) {
        try {
            if (System.nanoTime() - delayedUntilNs >= 0) {
                return false;
            }
            Runnable retry = () -> {
                try {
                    callMethod(resourceManager, "checkResourceDeclarations");
                } catch (ReflectiveOperationException failure) {
                    Agent.status.recordFailure("could not request a TaskManager", failure);
                }
            };
            Object mainThread = callMethod(resourceManager, "getMainThreadExecutor");
            callMethod(mainThread, "schedule", retry, RETRY_INTERVAL_MS, TimeUnit.MILLISECONDS);
            return true;
        } catch (Throwable failure) {
            Agent.status.recordFailure("could not delay the request for a TaskManager", failure);
            return false;
        }
    }
}
