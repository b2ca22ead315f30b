package dev.statestore.hook;

import java.util.StringJoiner;

/** Formats a Spark driver's part of the report for the operator. */
final class SparkDriverReport {
    /** A partition without an owner is removed after it has been idle for this long. */
    private static final long PARTITION_TTL_SECONDS = 3600;

    private SparkDriverReport() {}

    static String formatFields() throws ReflectiveOperationException {
        StringJoiner partitions = new StringJoiner(",", "[", "]");
        for (Partition partition : SparkDriverHook.PARTITIONS.values()) {
            String owner = partition.queryOwner();
            if (owner != null) {
                partitions.add("[" + Status.quoteJson(partition.directory) + "," + Status.quoteJson(owner) + ","
                        + Status.quoteJson(partition.providerClass) + "," + partition.getIdleSeconds() + "]");
            } else if (partition.getIdleSeconds() > PARTITION_TTL_SECONDS) {
                SparkDriverHook.PARTITIONS.remove(partition.directory, partition);
            }
        }
        // isLoading() is read after the owners, so that a load that began in between is not reported as finished.
        return "\"loading\":" + SparkDriverHook.isLoading()
                + ",\"checksStaleFiles\":" + SparkDriverHook.checksStaleFiles
                + ",\"progress\":" + SparkProgressHook.toJson()
                + ",\"partitions\":" + partitions;
    }
}
