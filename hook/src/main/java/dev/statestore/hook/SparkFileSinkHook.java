package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;

import java.util.Collections;
import java.util.Set;
import java.util.UUID;
import java.util.WeakHashMap;

/**
 * Fails a restored query if its file sink's log already contains later batches. Spark would commit every batch up to
 * the sink's latest without writing any output. A checkpoint does not record its sink, so only the driver can check
 * this.
 */
public final class SparkFileSinkHook {
    /** The UUID version of the query ids that a restore assigns. */
    private static final int RESTORED_QUERY_ID_VERSION = 8;

    /** Reading the latest batch id lists the sink's log, so only the first batch of a run is checked. */
    private static final Set<Object> CHECKED_SINKS =
            Collections.synchronizedSet(Collections.newSetFromMap(new WeakHashMap<>()));

    private SparkFileSinkHook() {}

    /** Runs when {@code FileStreamSink.addBatch} returns, before Spark commits {@code batchId}. */
    public static void onBatchAdded(Object sink, long batchId) {
        long latestBatchId;
        try {
            if (CHECKED_SINKS.contains(sink) || !isRestoredQuery(sink)) {
                return;
            }
            Object latestBatch = callMethod(getField(sink, "fileLog"), "getLatestBatchId");
            latestBatchId = (Boolean) callMethod(latestBatch, "isEmpty") ? -1 : (Long) callMethod(latestBatch, "get");
        } catch (Throwable failure) {
            // Logged instead of recorded in the status, because a recorded error disables the routes.
            System.err.println("statestore: could not check the log of " + sink + ": " + failure);
            return;
        }
        // The ids are equal after a write, and when Spark repeats the batch that a crash interrupted.
        if (latestBatchId > batchId) {
            throw new IllegalStateException("statestore: " + sink + " would discard batches " + batchId + " to "
                    + latestBatchId + " of this restored query, because its log already has those ids. Restore again"
                    + " with a new sink path in spec.snapshot.fileSinks or --file-sink.");
        }
        CHECKED_SINKS.add(sink);
    }

    private static boolean isRestoredQuery(Object sink) throws ReflectiveOperationException {
        Object context = callMethod(getField(sink, "sparkSession"), "sparkContext");
        Object queryId = callMethod(context, "getLocalProperty", "sql.streaming.queryId");
        return queryId != null && UUID.fromString((String) queryId).version() == RESTORED_QUERY_ID_VERSION;
    }
}
