package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.StringJoiner;

/** Aggregates RocksDB's metrics, which Spark exposes only in the progress event of each batch. */
public final class SparkProgressHook {
    private static final int MAX_QUERIES = 32;

    private static final Map<String, Long> TOTALS = new HashMap<>();
    /** The metrics of each query's last batch, least recently updated first. */
    private static final Map<Object, Map<String, Long>> LAST_BATCH_BY_QUERY = new LinkedHashMap<>(MAX_QUERIES, 1, true);

    private SparkProgressHook() {}

    public static synchronized void onQueryProgress(Object event) {
        try {
            Object progress = callMethod(event, "progress");
            Map<String, Long> batch = new HashMap<>();
            for (Object operator : (Object[]) callMethod(progress, "stateOperators")) {
                addMetrics((Map<?, ?>) callMethod(operator, "customMetrics"), batch);
                for (String name : new String[] {"numRowsTotal", "numStateStoreInstances"}) {
                    batch.merge(name, (Long) callMethod(operator, name), Long::sum);
                }
            }
            addMetrics(batch, TOTALS);
            LAST_BATCH_BY_QUERY.put(callMethod(progress, "id"), batch);
            if (LAST_BATCH_BY_QUERY.size() > MAX_QUERIES) {
                LAST_BATCH_BY_QUERY.remove(LAST_BATCH_BY_QUERY.keySet().iterator().next());
            }
        } catch (Throwable failure) {
            // Logged instead of recorded in the status, because a recorded error disables the routes.
            System.err.println("statestore: could not read a query's progress: " + failure);
        }
    }

    static synchronized String toJson() {
        Map<String, Long> lastBatchTotals = new HashMap<>();
        LAST_BATCH_BY_QUERY.values().forEach(batch -> addMetrics(batch, lastBatchTotals));
        return "{\"all\":" + toJson(TOTALS) + ",\"last\":" + toJson(lastBatchTotals) + "}";
    }

    private static void addMetrics(Map<?, ?> metrics, Map<String, Long> totals) {
        metrics.forEach((name, value) -> {
            // A name with a dot is the metric of a single partition.
            if (!name.toString().contains(".")) {
                totals.merge(name.toString(), (Long) value, Long::sum);
            }
        });
    }

    private static String toJson(Map<String, Long> metrics) {
        StringJoiner json = new StringJoiner(",", "{", "}");
        metrics.forEach((name, value) -> json.add(Status.quoteJson(name) + ":" + value));
        return json.toString();
    }
}
