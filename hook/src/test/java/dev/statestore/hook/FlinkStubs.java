package dev.statestore.hook;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;

/** The members of Flink's classes that a takeover accesses. One stub may represent several of those classes. */
final class FlinkStubs {
    private FlinkStubs() {}

    public enum Profile {
        ZERO, UNKNOWN, REGULAR;

        boolean allFieldsNoLessThan(Profile other) {
            return true;
        }
    }

    record Worker(String getResourceID) {
        Worker getTaskExecutorConnection() {
            return this;
        }

        String getInstanceId() {
            return getResourceID;
        }

        Profile getDefaultSlotResourceProfile() {
            return Profile.REGULAR;
        }

        Profile getAvailableResource() {
            return Profile.REGULAR;
        }
    }

    /** An allocation's first letter is its worker. The allocation of a reserve slot ends with "r". */
    record Slot(String getAllocationId) {
        Worker getTaskManagerLocation() {
            return new Worker(getAllocationId.substring(0, 1));
        }

        Profile getResourceProfile() {
            return getAllocationId.endsWith("r") ? Profile.ZERO : Profile.REGULAR;
        }
    }

    /** A subtask, whose id is the allocation that it last ran in. */
    record Vertex(String getID, String getExecutionState, int getAttemptNumber) {
        Vertex(String allocation) {
            this(allocation, "CANCELING", 0);
        }

        Optional<String> findLastAllocation() {
            return Optional.of(getID);
        }

        Optional<Worker> findLastLocation() {
            return Optional.of(new Slot(getID).getTaskManagerLocation());
        }

        Vertex getCurrentExecutionAttempt() {
            return this;
        }
    }

    record Graph(List<Vertex> getAllExecutionVertices) {
        Coordinator getCheckpointCoordinator() {
            return new Coordinator(true, false, Map.of());
        }
    }

    record Coordinator(boolean isPeriodicCheckpointingStarted, boolean isTriggering, Map<?, ?> getPendingCheckpoints) {}

    static final class MainThread implements Executor {
        final Queue<Runnable> tasks = new ConcurrentLinkedQueue<>();
        final List<Runnable> delayedTasks = new ArrayList<>();

        @Override
        public void execute(Runnable task) {
            tasks.add(task);
        }

        void schedule(Runnable task, long delay, TimeUnit unit) {
            delayedTasks.add(task);
        }

        /** Runs the tasks that were scheduled with a delay before this call. */
        void runDelayedTasks() {
            tasks.addAll(delayedTasks);
            delayedTasks.clear();
            runTasks();
        }

        void runTasks() {
            while (!tasks.isEmpty()) {
                tasks.remove().run();
            }
        }
    }

    /** Also its scheduler, checkpoint store and slot pool. */
    static final class JobMaster {
        final Object schedulerNG = this;
        final Object executionSlotAllocator = this;
        final Object completedCheckpointStore = this;
        final Object slotPoolService = this;
        final Object declarativeSlotPool = this;
        final String jobId = "job";
        final String jobManagerAddress = "address";
        final MainThread mainThread = new MainThread();
        final List<String> allocations = new ArrayList<>();
        Object checkpoint = new Object();
        Graph graph;
        int restartCount;
        int slotListingCount;
        String status = "RUNNING";
        RuntimeException statusFailure;
        RuntimeException restartFailure;

        String requestJobStatus() {
            if (statusFailure != null) {
                throw statusFailure;
            }
            return status;
        }

        Graph getExecutionGraph() {
            return graph;
        }

        CompletableFuture<Object> triggerCheckpoint(Object type) {
            return CompletableFuture.completedFuture(checkpoint);
        }

        void restartTasksWithDelay(Object result) {
            if (restartFailure != null) {
                throw restartFailure;
            }
            restartCount++;
        }

        MainThread getMainThreadExecutor() {
            return mainThread;
        }

        Object getLatestCheckpoint() {
            return checkpoint;
        }

        List<Slot> getAllSlotsInformation() {
            slotListingCount++;
            return allocations.stream().map(Slot::new).toList();
        }

        List<Object> getResourceRequirements() {
            return List.of();
        }

        boolean containsFreeSlot(String allocation) {
            return graph == null || !graph.getAllExecutionVertices().contains(new Vertex(allocation));
        }

        void releaseSlot(String allocation, Exception cause) {
            allocations.remove(allocation);
        }
    }

    /** Also its slot manager. Every worker has a free regular slot. */
    static final class ResourceManager {
        final Object slotManager = this;
        final Object slotStatusSyncer = this;
        final Object taskManagerTracker = this;
        final Executor mainThreadExecutor = Runnable::run;
        final List<String> requestedWorkers = new ArrayList<>();
        final Map<String, CompletableFuture<Void>> responses = new HashMap<>();
        boolean isStopped;

        List<Worker> getRegisteredTaskManagers() {
            return List.of(new Worker("b"), new Worker("c"));
        }

        CompletableFuture<Void> allocateSlot(String worker, String jobId, String address, Profile profile) {
            if (isStopped) {
                throw new IllegalStateException("the slot manager has stopped");
            }
            requestedWorkers.add(worker);
            return responses.computeIfAbsent(worker, key -> new CompletableFuture<>());
        }
    }
}
