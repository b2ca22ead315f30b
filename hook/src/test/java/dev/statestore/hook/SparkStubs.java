package dev.statestore.hook;

import java.util.Map;
import java.util.Properties;
import java.util.Set;
import scala.collection.immutable.$colon$colon;
import scala.collection.immutable.List;
import scala.collection.immutable.Nil$;

/** Stubs of the Spark driver classes, with the member names that the hook accesses by reflection. */
final class SparkStubs {
    private SparkStubs() {}

    public record Option(Object get) {
        public boolean isEmpty() {
            return get == null;
        }
    }

    public record StoreId(String storeCheckpointLocation, String storeName) {}

    public record ProviderId(StoreId storeId) {}

    /** {@code location} is null if no executor has loaded the store. */
    public record StoreCoordinator(String location) {
        public Option getLocation(ProviderId providerId) {
            return new Option(location);
        }

        List getPreferredLocations() {
            return location == null ? Nil$.MODULE$ : new $colon$colon(location, Nil$.MODULE$);
        }
    }

    public record Rdd(List dependencies) {}

    public record Split(int index) {}

    public record Task(List preferredLocations) {}

    public record TaskSet(Properties properties) {}

    public record Scheduler(Set<String> liveExecutors) {
        public boolean isExecutorAlive(String executor) {
            return liveExecutors.contains(executor);
        }
    }

    public record StateOperator(Map<String, Long> customMetrics, long numRowsTotal, long numStateStoreInstances) {}

    public record Progress(String id, StateOperator... stateOperators) {}

    public record ProgressEvent(Progress progress) {}

    /** A stage with one task. */
    public static final class TaskSetManager {
        final Scheduler org$apache$spark$scheduler$TaskSetManager$$sched;
        final int[] numFailures = {0};
        final int[] copiesRunning = {0};
        final Properties properties = new Properties();
        boolean isZombie;
        private final Task task;

        TaskSetManager(List preferredLocations, String... liveExecutors) {
            task = new Task(preferredLocations);
            org$apache$spark$scheduler$TaskSetManager$$sched = new Scheduler(Set.of(liveExecutors));
        }

        public Task[] tasks() {
            return new Task[] {task};
        }

        public TaskSet taskSet() {
            return new TaskSet(properties);
        }

        public boolean[] successful() {
            return new boolean[] {false};
        }

        public boolean isZombie() {
            return isZombie;
        }

        public int runningTasks() {
            return 0;
        }
    }
}
