package org.apache.flink.runtime.executiongraph.failover;

/** A stub of the class that the hook loads by name. */
public record FailureHandlingResult() {
    public static FailureHandlingResult restartable(Object execution, Object cause, long time, Object labels,
            Object subtasks, long delayMs, boolean isGlobal, boolean isRootCause) {
        return new FailureHandlingResult();
    }
}
