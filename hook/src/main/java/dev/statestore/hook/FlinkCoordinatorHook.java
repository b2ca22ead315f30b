package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.loadEngineClass;
import static dev.statestore.hook.Reflection.setField;

import java.util.Arrays;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * Callbacks for the instrumented classes of a JobManager. They detect a lost worker sooner, and shorten the restart
 * delay after the loss.
 */
public final class FlinkCoordinatorHook {
    private static final long LOST_WORKER_RESTART_DELAY_MS = 100;
    private static final long DEFAULT_INITIAL_BACKOFF_MS = 1_000;
    private static final long DEFAULT_MAX_BACKOFF_MS = 60_000;
    private static final int MAX_CAUSE_DEPTH = 16;

    /**
     * A surviving worker can report a broken connection before the JobManager detects the loss. A permanent network
     * failure causes the same exception, so only the first one after each worker registration counts as a loss.
     */
    private static final AtomicBoolean ACCEPTS_CONNECTION_FAILURE_AS_LOSS = new AtomicBoolean();
    private static LivenessProber prober;

    private FlinkCoordinatorHook() {}

    public static synchronized void onWorkerRegistered(Object resourceManager, Object gateway, Object registration) {
        try {
            ACCEPTS_CONNECTION_FAILURE_AS_LOSS.set(true);
            FlinkSlotRequest.resourceManager = resourceManager;
            String timeoutSeconds = System.getenv("STATESTORE_DETECTION_SECONDS");
            if (timeoutSeconds == null) {
                return;
            } else if (prober == null) {
                prober = LivenessProber.start(Integer.parseInt(timeoutSeconds));
            }
            Object workerId = callMethod(registration, "getResourceId");
            Class<?> gatewayType =
                    loadEngineClass(resourceManager, "org.apache.flink.runtime.resourcemanager.ResourceManagerGateway");
            // Calls on the gateway run in the ResourceManager's main thread.
            Object selfGateway = callMethod(resourceManager, "getSelfGateway", gatewayType);
            prober.addWorker(workerId, (String) callMethod(gateway, "getHostname"),
                    reason -> callMethod(selfGateway, "disconnectTaskManager", workerId, new TimeoutException(reason)));
        } catch (Throwable failure) {
            Agent.status.recordFailure("could not probe a TaskManager", failure);
        }
    }

    public static synchronized void onWorkerDisconnected(Object workerId) {
        FlinkWorkerRequestHook.onWorkerLost(String.valueOf(workerId));
        if (prober != null) {
            prober.removeWorker(workerId);
        }
    }

    /**
     * Called when the restart strategy records a failure. After a worker loss, schedules the restart almost immediately
     * and excludes the failure from the exponential backoff. Returns {@code isNewAttempt} unchanged.
     */
    public static boolean onFailure(boolean isNewAttempt, Object strategy, Object cause) {
        try {
            if (isNewAttempt && hasDefaultDelays(strategy) && isWorkerLoss((Throwable) cause)) {
                setField(strategy, "nextRestartTimestamp", System.currentTimeMillis() + LOST_WORKER_RESTART_DELAY_MS);
                setField(strategy, "currentRestartAttempt", (Integer) getField(strategy, "currentRestartAttempt") - 1);
            }
        } catch (Throwable failure) {
            Agent.status.recordFailure("could not shorten the restart delay", failure);
        }
        return isNewAttempt;
    }

    /** A job can configure its restart delays in code, which the admission webhook cannot detect. */
    private static boolean hasDefaultDelays(Object strategy) throws ReflectiveOperationException {
        return (Long) getField(strategy, "initialBackoffMS") == DEFAULT_INITIAL_BACKOFF_MS
                && (Long) getField(strategy, "maxBackoffMS") == DEFAULT_MAX_BACKOFF_MS
                && (Integer) getField(strategy, "attemptsBeforeResetBackoff") == Integer.MAX_VALUE;
    }

    private static boolean isWorkerLoss(Throwable cause) {
        // JobMaster fails the tasks of a disconnected worker synchronously, with an exception of any type.
        if (Arrays.stream(new Throwable().getStackTrace())
                .anyMatch(frame -> frame.getMethodName().equals("disconnectTaskManager"))) {
            return true;
        }
        for (int depth = 0; cause != null && depth < MAX_CAUSE_DEPTH; depth++, cause = cause.getCause()) {
            // toString() starts with the original class name even if the exception is still in serialized form.
            String text = cause.toString();
            if (text.startsWith("org.apache.flink.util.FlinkExpectedException")
                    || text.startsWith("org.apache.flink.runtime.io.network.netty.exception.")) {
                return ACCEPTS_CONNECTION_FAILURE_AS_LOSS.getAndSet(false);
            }
        }
        return false;
    }
}
