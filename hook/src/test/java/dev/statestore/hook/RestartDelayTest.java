package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.junit.jupiter.api.Test;

final class RestartDelayTest extends HookTestBase {
    /** The fields of Flink's exponential delay strategy after its first failure. */
    private static final class Strategy {
        long initialBackoffMS = 1_000;
        long maxBackoffMS = 60_000;
        int attemptsBeforeResetBackoff = Integer.MAX_VALUE;
        long nextRestartTimestamp = Long.MAX_VALUE;
        int currentRestartAttempt = 1;
    }

    /** The hook detects a worker loss by this method name in the stack trace. */
    private static Strategy disconnectTaskManager(Strategy strategy) {
        return recordFailure(strategy, new IllegalStateException());
    }

    private static Strategy recordFailure(Strategy strategy, Throwable cause) {
        assertTrue(FlinkCoordinatorHook.onFailure(true, strategy, cause));
        assertNull(Agent.status.getError());
        return strategy;
    }

    @Test
    void workerLossShortensTheDelayAndIsNotCounted() {
        Strategy strategy = disconnectTaskManager(new Strategy());
        assertEquals(0, strategy.currentRestartAttempt);
        assertTrue(strategy.nextRestartTimestamp <= System.currentTimeMillis() + 100);
    }

    @Test
    void jobFailureKeepsItsDelay() {
        assertEquals(Long.MAX_VALUE, recordFailure(new Strategy(), new IllegalStateException()).nextRestartTimestamp);
    }

    @Test
    void userDefinedDelayIsKept() {
        Strategy strategy = new Strategy();
        strategy.initialBackoffMS = 5_000;
        assertEquals(Long.MAX_VALUE, disconnectTaskManager(strategy).nextRestartTimestamp);
    }

    @Test
    void connectionFailureCountsAsALossOncePerRegistration() {
        Throwable cause = new IllegalStateException(new Exception() {
            private static final long serialVersionUID = 1;

            @Override
            public String toString() {
                return "org.apache.flink.runtime.io.network.netty.exception.RemoteTransportException: reset";
            }
        });
        FlinkCoordinatorHook.onWorkerRegistered(null, null, null);
        assertEquals(0, recordFailure(new Strategy(), cause).currentRestartAttempt);
        assertEquals(1, recordFailure(new Strategy(), cause).currentRestartAttempt);
    }
}
