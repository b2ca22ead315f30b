package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

/** One partition of one stateful operator, as tracked in a Spark driver. */
final class Partition {
    final String directory;
    /** The class name of the state store provider. Empty until a task for this partition has been scheduled. */
    volatile String providerClass = "";
    private final long lastScheduledNs = System.nanoTime();
    private final Object coordinator;
    private final Object providerId;

    Partition(Object coordinator, Object providerId) throws ReflectiveOperationException {
        this.coordinator = coordinator;
        this.providerId = providerId;
        Object store = callMethod(providerId, "storeId");
        Object location = callMethod(store, "storeCheckpointLocation");
        // A join has several named stores, each in a subdirectory of the partition's directory.
        directory = (callMethod(store, "storeName").equals("default") ? location : callMethod(location, "getParent"))
                .toString();
    }

    /** Copies {@code providerClass} to {@code next}, a newer record of the same partition, and returns it. */
    Partition carryOverTo(Partition next) {
        next.providerClass = providerClass;
        return next;
    }

    /** Returns the time since Spark last planned a task for this partition. */
    long getIdleSeconds() {
        return (System.nanoTime() - lastScheduledNs) / 1_000_000_000;
    }

    /**
     * Returns the id of the executor that last loaded this partition. Returns null before the first load and after the
     * query has stopped.
     */
    String queryOwner() throws ReflectiveOperationException {
        Object location = callMethod(coordinator, "getLocation", providerId);
        return (Boolean) callMethod(location, "isEmpty") ? null : parseExecutorId(callMethod(location, "get"));
    }

    /** Returns the ID in a {@code location} of the form {@code executor_HOST_ID}. */
    static String parseExecutorId(Object location) {
        return location.toString().split("_", 3)[2];
    }
}
