package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.loadEngineClass;

import java.lang.reflect.Constructor;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.WeakHashMap;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Callbacks for the instrumented scheduler of a Spark driver. They run each state partition's task on the first live
 * executor of the route that the operator sent. After any failure, Spark schedules as it would without the hook.
 */
public final class SparkDriverHook {
    /**
     * Passes a task's partition to the scheduler: the task's last preferred executor id is this prefix followed by the
     * partition's directory. No real executor has such an id.
     */
    private static final String MARKER_PREFIX = "statestore:";
    private static final String STORE_KEY_PREFIX = "spark.sql.streaming.stateStore.";
    private static final String CHANGELOG_KEY = STORE_KEY_PREFIX + "rocksdb.changelogCheckpointing.enabled";
    private static final String STALE_FILE_CHECK_KEY = STORE_KEY_PREFIX + "rocksdb.checkStaleReusedFilesInSnapshot";
    /** If an executor starts none of its tasks for this long, it may be stuck, and other executors may run them. */
    private static final long EXECUTOR_TIMEOUT_NS = 30_000_000_000L;
    /** If an executor timed out without starting any task of a stage, no task waits for it for this long. */
    private static final long STUCK_EXECUTOR_TTL_NS = 600_000_000_000L;
    /** Routes expire this long after the last operator request. Stale routes would keep new executors idle. */
    private static final long ROUTES_TTL_NS = 120_000_000_000L;

    static final Map<String, Partition> PARTITIONS = new ConcurrentHashMap<>();
    /** Whether any query enables changelog checkpointing without disabling the check for stale files. */
    static volatile boolean checksStaleFiles;

    private static final ThreadLocal<Object[]> LOCATION_QUERY = new ThreadLocal<>();
    private static final Map<Object, TaskSet> TASK_SETS = Collections.synchronizedMap(new WeakHashMap<>());
    private static final Map<String, Long> STUCK_SINCE_NS = new ConcurrentHashMap<>();

    private SparkDriverHook() {}

    /**
     * Called when Spark looks up the executor that last loaded a state store. This lookup identifies the RDD as
     * stateful to {@link #getPreferredLocations}, which runs next on the same thread.
     */
    public static void onLocationQuery(Object coordinator, Object providerId) {
        LOCATION_QUERY.set(new Object[] {coordinator, providerId});
    }

    /**
     * Returns the preferred locations of a stateful RDD's {@code split}: the owner, the remaining executors of the
     * route, and the marker. Returns {@code locations} unchanged for any other RDD.
     */
    public static Object getPreferredLocations(Object locations, Object rdd, Object split) {
        Object[] locationQuery = LOCATION_QUERY.get();
        if (locationQuery == null) {
            return locations;
        }
        LOCATION_QUERY.remove();
        try {
            Partition partition = new Partition(locationQuery[0], locationQuery[1]);
            PARTITIONS.merge(partition.directory, partition, Partition::carryOverTo);
            registerParentPartitions(rdd, (Integer) callMethod(split, "index"));
            Set<String> executors = new LinkedHashSet<>();
            // Every entry uses the owner's host, because coalesce() selects a location by host.
            String prefix = "executor_none_";
            if (!(Boolean) callMethod(locations, "isEmpty")) {
                String firstLocation = callMethod(locations, "head").toString();
                String owner = Partition.parseExecutorId(firstLocation);
                prefix = firstLocation.substring(0, firstLocation.length() - owner.length());
                executors.add(owner);
            } else if (!getRoute(partition.directory).isEmpty()) {
                executors.add("none");
            }
            executors.addAll(getRoute(partition.directory));
            executors.add(MARKER_PREFIX + partition.directory);
            return toScalaList(prefix, new ArrayList<>(executors), locations);
        } catch (Throwable failure) {
            Agent.status.recordError("could not compute the preferred locations of a partition: " + failure);
            return locations;
        }
    }

    /** Returns true if task {@code index} must not run on the offered {@code executor}. */
    public static boolean isTaskExcluded(boolean isExcludedBySpark, Object manager, int index, String executor) {
        try {
            TaskSet taskSet = TASK_SETS.get(manager);
            if (taskSet == null) {
                taskSet = new TaskSet(manager);
                TASK_SETS.put(manager, taskSet);
            }
            return isExcludedBySpark || taskSet.isTaskExcluded(manager, index, executor);
        } catch (Throwable failure) {
            Agent.status.recordError("could not route task " + index + ": " + failure);
            return isExcludedBySpark;
        }
    }

    /** Returns whether a stage is still running in which a partition moved to another executor. */
    static boolean isLoading() throws ReflectiveOperationException {
        synchronized (TASK_SETS) {
            for (Map.Entry<Object, TaskSet> entry : TASK_SETS.entrySet()) {
                Object manager = entry.getKey();
                if (entry.getValue().hasMovedPartition
                        && (!(Boolean) callMethod(manager, "isZombie")
                                || (Integer) callMethod(manager, "runningTasks") > 0)) {
                    return true;
                }
            }
        }
        return false;
    }

    private static List<String> getRoute(String directory) {
        return RouteServer.getRoutes(ROUTES_TTL_NS).getOrDefault(directory, Collections.emptyList());
    }

    /**
     * Spark queries locations only for the last stateful operator of a stage. This queries the earlier operators, so
     * that their partitions are also reported and prefetched.
     */
    private static void registerParentPartitions(Object rdd, int index) throws ReflectiveOperationException {
        for (Object dependency : toJavaList(callMethod(rdd, "dependencies"))) {
            if (loadEngineClass(rdd, "org.apache.spark.OneToOneDependency").isInstance(dependency)) {
                Object parent = callMethod(dependency, "rdd");
                Object split = ((Object[]) callMethod(parent, "partitions"))[index];
                if (!callMethod(parent, "preferredLocations", split).toString().contains(MARKER_PREFIX)) {
                    registerParentPartitions(parent, index);
                }
            }
        }
    }

    private static List<Object> toJavaList(Object sequence) throws ReflectiveOperationException {
        List<Object> items = new ArrayList<>();
        for (Object remaining = callMethod(sequence, "toList");
                !(Boolean) callMethod(remaining, "isEmpty");
                remaining = callMethod(remaining, "tail")) {
            items.add(callMethod(remaining, "head"));
        }
        return items;
    }

    private static Object toScalaList(String prefix, List<String> items, Object engineObject)
            throws ReflectiveOperationException {
        Constructor<?> consConstructor =
                loadEngineClass(engineObject, "scala.collection.immutable.$colon$colon").getConstructors()[0];
        Object list = loadEngineClass(engineObject, "scala.collection.immutable.Nil$").getField("MODULE$").get(null);
        for (int index = items.size() - 1; index >= 0; index--) {
            list = consConstructor.newInstance(prefix + items.get(index), list);
        }
        return list;
    }

    /** The tasks of one stage attempt. Spark's scheduler holds its lock while it calls these methods. */
    private static final class TaskSet {
        private final Object scheduler;
        private final int[] failureCounts;
        private final int[] runningCopyCounts;
        /** Indexed by task. Null for a stateless task. */
        private final String[] owners;
        private final String[] directories;
        private final List<List<String>> candidatesByTask = new ArrayList<>();
        private final Map<String, Long> lastStartNs = new HashMap<>();
        private final long createdNs = System.nanoTime();
        volatile boolean hasMovedPartition;

        TaskSet(Object manager) throws ReflectiveOperationException {
            scheduler = getField(manager, "org$apache$spark$scheduler$TaskSetManager$$sched");
            failureCounts = (int[]) getField(manager, "numFailures");
            runningCopyCounts = (int[]) getField(manager, "copiesRunning");
            Object[] tasks = (Object[]) callMethod(manager, "tasks");
            owners = new String[tasks.length];
            directories = new String[tasks.length];
            for (int index = 0; index < tasks.length; index++) {
                List<String> candidates = new ArrayList<>();
                candidatesByTask.add(candidates);
                Object locations = callMethod(tasks[index], "preferredLocations");
                String lastLocation =
                        (Boolean) callMethod(locations, "isEmpty") ? "" : callMethod(locations, "last").toString();
                if (!lastLocation.contains(MARKER_PREFIX)) {
                    continue;
                }
                String directory = Partition.parseExecutorId(lastLocation).substring(MARKER_PREFIX.length());
                directories[index] = directory;
                Properties settings = (Properties) callMethod(callMethod(manager, "taskSet"), "properties");
                checksStaleFiles |= Boolean.parseBoolean(settings.getProperty(CHANGELOG_KEY))
                        && Boolean.parseBoolean(settings.getProperty(STALE_FILE_CHECK_KEY, "true"));
                PARTITIONS.get(directory).providerClass = settings.getProperty(STORE_KEY_PREFIX + "providerClass", "");
                owners[index] = Partition.parseExecutorId(callMethod(locations, "head"));
                List<String> route = getRoute(directory);
                if (!route.isEmpty()) {
                    // The partition moved after the operator observed it. Moving it back would load it again.
                    if (!route.get(0).equals(owners[index])) {
                        candidates.add(owners[index]);
                    }
                    candidates.addAll(route.subList(1, route.size()));
                }
            }
        }

        boolean isTaskExcluded(Object manager, int index, String executor) throws ReflectiveOperationException {
            if (owners[index] == null) {
                return false;
            }
            long nowNs = System.nanoTime();
            // A retry or a speculative copy may need another executor.
            String target = failureCounts[index] == 0 && runningCopyCounts[index] == 0 ? selectExecutor(index) : null;
            if (target != null && !target.equals(executor) && shouldWaitFor(target, nowNs)) {
                return true;
            }
            if (runningCopyCounts[index] == 0 && !((boolean[]) callMethod(manager, "successful"))[index]) {
                STUCK_SINCE_NS.remove(executor);
                lastStartNs.put(executor, nowNs);
                hasMovedPartition |= !executor.equals(owners[index]);
            }
            return false;
        }

        /**
         * Returns the executor for task {@code index}, or null if any may run it. If the partition's owner is dead, a
         * route that arrived after the stage began also applies.
         */
        private String selectExecutor(int index) throws ReflectiveOperationException {
            String target = findFirstAlive(candidatesByTask.get(index));
            return target != null || isAlive(owners[index]) ? target : findFirstAlive(getRoute(directories[index]));
        }

        private boolean shouldWaitFor(String executor, long nowNs) {
            if (nowNs - lastStartNs.getOrDefault(executor, createdNs) > EXECUTOR_TIMEOUT_NS) {
                if (!lastStartNs.containsKey(executor)) {
                    STUCK_SINCE_NS.put(executor, nowNs);
                }
                return false;
            }
            STUCK_SINCE_NS.values().removeIf(sinceNs -> nowNs - sinceNs > STUCK_EXECUTOR_TTL_NS);
            return !STUCK_SINCE_NS.containsKey(executor);
        }

        private String findFirstAlive(List<String> executors) throws ReflectiveOperationException {
            for (String executor : executors) {
                if (isAlive(executor)) {
                    return executor;
                }
            }
            return null;
        }

        /** Also returns false for an executor that is being decommissioned. */
        private boolean isAlive(String executor) throws ReflectiveOperationException {
            return (Boolean) callMethod(scheduler, "isExecutorAlive", executor);
        }
    }
}
